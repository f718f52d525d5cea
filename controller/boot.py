"""The controller's side of a boot, from started workers to a serving engine."""

import dataclasses
from collections.abc import Callable, Mapping

from tidegate.adapters.messages import (
    Agreement,
    Allowance,
    Confirmation,
    Go,
    Hello,
    Loaded,
    Offer,
    Probing,
    Proceed,
)
from tidegate.controller import stacks
from tidegate.controller.budget import reports
from tidegate.controller.budget.agreement import Budget, Wishes, agree
from tidegate.controller.budget.ladder import next_rung
from tidegate.controller.budget.refit import concessions, late_bytes, refit
from tidegate.controller.budget.shares import shares
from tidegate.controller.deployment import Deployment
from tidegate.controller.errors import EngineFailure, Refusal
from tidegate.controller.group import Group
from tidegate.controller.knobs import knob_ranges
from tidegate.controller.preflight import Blueprint
from tidegate.controller.rounds import Rounds
from tidegate.controller.steering import Steering
from tidegate.controller.tuner import SMALLEST_TOKENS, Scale
from tidegate.controller.units import show_bytes

PROBE_BUDGET_S = {"cpu": 10, "cuda": 120}


class Boot:
    _report: reports.Report

    def __init__(
        self, deployment: Deployment, blueprint: Blueprint, group: Group, device: str, check_stop: Callable[[], None]
    ) -> None:
        self._deployment = deployment
        self._blueprint = blueprint
        self._config = config = deployment.config
        self._group = group
        self._device = device
        self._rounds = Rounds(deployment, group, check_stop)
        self._wishes = Wishes(
            config.memory.floor,
            config.memory.kv,
            config.max_context_tokens,
            config.prefill.max_chunk_tokens,
            config.prefill.min_chunk_tokens,
            on_cpu=device == "cpu",
        )

    def run(self) -> Steering:
        self._check_adapters()
        self._await_weights()
        if self._config.memory.probe:
            self._probe()
        steering = self._confirm(self._agree())
        self._rounds.enter("starting the endpoint")
        self._rounds.until(
            lambda views: views[0].serving and len(self._deployment.samples()) == self._config.parallel.tp
        )
        return steering

    def _check_adapters(self) -> None:
        self._rounds.enter(f"starting {self._config.engine} and loading the adapters")
        hellos = self._deployment.hellos = self._rounds.gather(Hello)
        stacks.require_alike(hellos, self._config.engine)
        names, version = ", ".join(stacks.adapter_names(hellos[0])), hellos[0].engine_version
        self._deployment.events.add("adapters", f"every rank of {self._config.engine} {version} applied {names}")
        self._rounds.answer(Proceed())

    def _await_weights(self) -> None:
        self._rounds.enter("loading the weights")
        readings = {rank: loaded.reading for rank, loaded in self._rounds.gather(Loaded).items()}
        rank, share = min(shares(readings, self._wishes.floor_bytes).items(), key=lambda item: item[1].free_bytes)
        if share.free_bytes <= 0:
            raise Refusal(
                f"with the weights loaded, rank {rank} is {show_bytes(-share.free_bytes)} past its floor: of "
                f"{show_bytes(share.total_bytes)}, it holds {show_bytes(readings[rank].reserved_bytes)}, others hold "
                f"{show_bytes(share.non_torch_bytes)}, and memory.floor keeps {show_bytes(share.floor_bytes)} free"
            )
        self._rounds.answer(Allowance(share.free_bytes))

    def _probe(self) -> None:
        self._rounds.enter("probing what a prefill costs")
        wishes, budget_s = self._wishes, PROBE_BUDGET_S[self._device]
        while rung := next_rung(self._rounds.gather(Probing), wishes.floor_bytes, wishes.max_chunk_tokens, budget_s):
            self._rounds.answer(rung)
        self._rounds.answer(Proceed())

    def _agree(self) -> Budget:
        self._rounds.enter("agreeing on the KV cache")
        fingerprint = self._blueprint.fingerprint(self._device, self._deployment.hellos[0].engine_version)
        last_late_bytes = reports.last_late_bytes(self._blueprint.state_folder, fingerprint)
        ceiling_tokens = None
        while True:
            offers = self._rounds.gather(Offer)
            self._start_report(offers, fingerprint)
            try:
                budget = agree(offers, self._wishes, last_late_bytes, ceiling_tokens)
            except Refusal as refusal:
                raise self._reported(refusal) from None
            transient_bytes = max(rank.item("transient").bytes for rank in budget.ranks)
            self._rounds.answer(Agreement(budget.kv_tokens, transient_bytes))
            if not offers[0].provisional:
                self._deployment.budget = budget
                self._deployment.events.add("budget", f"a KV cache of {budget.kv_tokens:,} tokens: {budget.reason}")
                return budget
            ceiling_tokens = budget.kv_tokens
            self._rounds.enter("warming up under a ceiling for the KV cache")

    def _confirm(self, agreed: Budget) -> Steering:
        self._rounds.enter("allocating the KV cache and warming up")
        confirmations = self._rounds.gather(Confirmation)
        for rank, confirmed in confirmations.items():
            if confirmed.kv_tokens != agreed.kv_tokens:
                raise EngineFailure(
                    f"rank {rank} allocated {confirmed.kv_tokens:,} KV tokens, not the agreed {agreed.kv_tokens:,}"
                )
        self._deployment.kv_tokens = {rank: confirmed.kv_tokens for rank, confirmed in confirmations.items()}
        budget = self._deployment.budget = self._refit(agreed, confirmations)
        steering = self._steering(budget, confirmations)
        self._rounds.answer(Go(steering.knobs, budget.context_tokens))
        return steering

    def _refit(self, agreed: Budget, confirmations: Mapping[int, Confirmation]) -> Budget:
        offers = dict(enumerate(self._report.offers))
        late = late_bytes(offers, confirmations, self._wishes.on_cpu)
        engine_tokens = min(confirmed.context_tokens for confirmed in confirmations.values())

        def record(budget: Budget) -> None:
            outcome = reports.Outcome(
                budget.kv_tokens, budget.context_tokens, budget.chunk_tokens, tuple(late.values())
            )
            self._report = dataclasses.replace(self._report, outcome=outcome)

        record(agreed)
        try:
            if engine_tokens < (self._wishes.context_tokens or 0):
                raise Refusal(f"max_context_tokens: with this KV cache the engine takes only {engine_tokens:,} tokens")
            agreed = dataclasses.replace(agreed, context_tokens=min(agreed.context_tokens, engine_tokens))
            budget = refit(offers, self._wishes, agreed, late)
        except Refusal as refusal:
            raise self._reported(refusal) from None
        record(budget)
        self._save_report()
        if given_up := concessions(agreed, budget):
            self._deployment.events.add(
                "warning",
                f"graph capture and warm-up took up to {show_bytes(max(late.values()))} more than planned, which "
                f"lowers {', '.join(given_up)}; the next boot makes the KV cache smaller instead",
            )
        lowered = ", since larger ones do not fit" * (budget.chunk_tokens < self._wishes.max_chunk_tokens)
        self._deployment.events.add(
            "budget",
            f"contexts of up to {budget.context_tokens:,} tokens, in chunks of {budget.chunk_tokens:,}{lowered}",
        )
        return budget

    def _steering(self, budget: Budget, confirmations: Mapping[int, Confirmation]) -> Steering:
        ranks, smallest = confirmations.values(), self._config.prefill.min_chunk_tokens
        ranges = knob_ranges(
            min(budget.chunk_tokens, *(rank.max_chunk_tokens for rank in ranks)),
            smallest,
            max(rank.chunk_alignment_tokens for rank in ranks),
            min(rank.reading.limit_bytes or rank.reading.total_bytes for rank in ranks),
        )
        idle_bytes = min(rank.reading.usable_bytes for rank in ranks)
        scale = Scale(ranges["chunk_tokens"], smallest or SMALLEST_TOKENS, len(ranks), idle_bytes)
        return Steering(self._deployment, self._group, ranges, scale)

    def _start_report(self, offers: Mapping[int, Offer], fingerprint: str) -> None:
        config, launched_tokens = self._config, min(offer.model_context_tokens for offer in offers.values())
        model_tokens = self._blueprint.model.shape.context_tokens if config.max_context_tokens else None
        self._report = self._deployment.report = reports.Report(
            time=reports.now(),
            name=config.deployment_name,
            engine=config.engine,
            engine_version=self._deployment.hellos[0].engine_version,
            model=config.model,
            model_context_tokens=max(launched_tokens, model_tokens or 0),
            fingerprint=fingerprint,
            wishes=self._wishes,
            offers=tuple(offers.values()),
        )

    def _save_report(self) -> None:
        try:
            self._deployment.report_path = str(reports.save(self._report, self._blueprint.state_folder))
        except OSError as error:
            self._deployment.events.add("warning", f"the boot report is not saved: {error}")

    def _reported(self, refusal: Refusal) -> Refusal:
        self._report = dataclasses.replace(self._report, refusal=str(refusal))
        self._save_report()
        path = self._deployment.report_path
        return Refusal(*refusal.problems, f"To see what would fit: tidegate plan {path} --help") if path else refusal
