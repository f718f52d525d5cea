"""The controller's side of a boot, from started workers to a serving engine."""

import dataclasses
from collections.abc import Mapping

from tidegate.adapters.messages import (
    Allowance,
    Caps,
    Claim,
    Confirmation,
    Go,
    Hello,
    Loaded,
    Loading,
    Offer,
    Proceed,
    Reading,
)
from tidegate.adapters.transient import last_runs
from tidegate.controller import stacks
from tidegate.controller.budget import rooms
from tidegate.controller.budget.agreement import state_blocks
from tidegate.controller.budget.fitting import Wishes
from tidegate.controller.budget.ladder import Bounds, next_rung
from tidegate.controller.budget.offers import cost_models
from tidegate.controller.budget.refit import WarmUpTookMore
from tidegate.controller.budget.rehearsal import next_rehearsal
from tidegate.controller.budget.shares import shares
from tidegate.controller.deployment import Deployment
from tidegate.controller.errors import EngineFailure, Lost, Refusal, TidegateError
from tidegate.controller.group import Group
from tidegate.controller.knobs import unknown_knob
from tidegate.controller.learning import Learning
from tidegate.controller.preflight import Blueprint
from tidegate.controller.probing import Prober
from tidegate.controller.recovery.incidents import ran_out
from tidegate.controller.recovery.journal import Booted
from tidegate.controller.recovery.precautions import (
    Precautions,
    Progress,
    Relaunch,
    after_running_out,
    require_state_blocks,
)
from tidegate.controller.rounds import Rounds
from tidegate.controller.sizing import Sizing
from tidegate.controller.steering import Steering
from tidegate.controller.units import show_bytes
from tidegate.workers.engines import ENGINES

PROBE_BUDGET_S = {"cpu": 10, "cuda": 120}
LOGITS = "logits_budget_bytes"
ROOMIER = 1.1  # with so much more memory than a boot that ran out, its precautions are dropped


class Boot:
    _wishes: Wishes

    def __init__(
        self, deployment: Deployment, blueprint: Blueprint, group: Group, device: str, precautions: Precautions
    ) -> None:
        self._deployment = deployment
        self._blueprint = blueprint
        self._config = config = deployment.config
        self._engine = ENGINES[config.engine]
        self._stated_requests = self._engine.stated_requests(config.engine_args)
        self._group = group
        self._device = device
        self._precautions = precautions
        self._observe = config.memory.mode == "observe"
        self._rounds = Rounds(deployment, group)
        self._prober = Prober(self._rounds, deployment.events, config.memory.floor)
        self._launched: Progress | None = None  # once the weights are in
        self._streams = False  # whether the logits budget is a streaming indexer's, and Tidegate's to choose
        self._sizing: Sizing | None = None

    def run(self) -> Booted:
        """Raises `Relaunch` if other launch settings may get further."""
        try:
            return self._run()
        except (EngineFailure, WarmUpTookMore) as error:
            if self._launched is None and self._precautions.room_bytes and not isinstance(error, Lost):
                self._deployment.lessons.keep_precautions("", Precautions())  # the engine may not take them
            if self._observe or (isinstance(error, EngineFailure) and not ran_out(error)):
                raise
            raise self._after_running_out(error) from None

    def _run(self) -> Booted:
        hello = self._check_adapters()
        bounds = self._await_weights(stacks.adapter_names(hello))
        if self._config.memory.probe:
            self._rounds.enter("probing what a prefill costs")
            self._prober.run(lambda climbs: next_rung(climbs, bounds))
        try:
            sizing = self._agree(hello, bounds.logits_bytes)
        except Refusal as refusal:
            if self._blueprint.model.shape.has_indexer and (bounds.logits_bytes or 0) > rooms.SMALLEST_LOGITS_BYTES:
                said = f"the indexer's logits take up to {show_bytes(bounds.logits_bytes or 0)} of the transient"
                raise Refusal(*refusal.problems, f"{said}; prefill.max_logits_bytes lowers that") from None
            raise
        self._rounds.enter("allocating the KV cache and warming up")
        if sizing.offers[0].engine.rehearses:
            self._rehearse(sizing, bounds)
        booted = self._confirm(sizing)
        self._rounds.enter("starting the endpoint")
        ranks = self._config.parallel.tp
        self._rounds.until(lambda views: views[0].serving and len(self._deployment.samples()) == ranks)
        return booted

    def _check_adapters(self) -> Hello:
        engine = self._config.engine
        self._rounds.enter(f"starting {engine} and loading the adapters")
        hellos = self._deployment.hellos = self._rounds.gather(Hello)
        stacks.require_alike(hellos, engine)
        names, version = stacks.adapter_names(hellos[0]), hellos[0].engine_version
        if (variable := self._blueprint.hand_tuning.variables.get(LOGITS)) and "logits" not in names:
            raise Refusal(f"env: {variable} is a pin, and {unknown_knob(LOGITS)} ({engine} {version})")
        if self._config.prefill.max_logits_bytes and "logits" not in names:
            raise Refusal(f"prefill.max_logits_bytes: {unknown_knob(LOGITS)} ({engine} {version})")
        self._deployment.events.add("adapters", f"every rank of {engine} {version} applied {', '.join(names)}")
        self._rounds.answer(Proceed())
        return hellos[0]

    def _await_weights(self, adapters: list[str]) -> Bounds:
        self._rounds.enter("loading the weights")
        floor_bytes = self._config.memory.floor
        while loading := self._rounds.gather(Loading, unless=Loaded):  # once more for a draft model
            caps = self._caps({rank: asked.reading for rank, asked in loading.items()})
            self._rounds.answer(Caps(0 if self._observe else floor_bytes, caps))
        loaded = self._rounds.gather(Loaded)
        readings = {rank: asked.reading for rank, asked in loaded.items()}
        rank, share = min(shares(readings, floor_bytes).items(), key=lambda item: item[1].free_bytes)
        if share.free_bytes <= 0 and not self._observe:
            raise Refusal(
                f"with the weights loaded, rank {rank} is {show_bytes(-share.free_bytes)} past its floor: of "
                f"{show_bytes(share.total_bytes)}, it holds {show_bytes(readings[rank].reserved_bytes)}, others hold "
                f"{show_bytes(share.non_torch_bytes)}, and memory.floor keeps {show_bytes(share.floor_bytes)} free"
            )
        free_bytes = share.free_bytes if share.free_bytes > 0 else readings[rank].available_bytes
        self._note_launch(Progress(free_bytes, loaded[0].chunk_tokens, stated_requests=self._stated_requests))
        logits_bytes = self._logits_budget(free_bytes, adapters) if "logits" in adapters and not self._observe else None
        self._rounds.answer(Allowance(free_bytes, logits_bytes, self._caps(readings)))
        too_large = tuple(step.rung for step in self._precautions.too_large)
        seconds, compiles = PROBE_BUDGET_S[self._device], self._device == "cuda"
        return Bounds(floor_bytes, loaded[0].chunk_tokens, seconds, logits_bytes, too_large, compiles)

    def _note_launch(self, launched: Progress) -> None:
        """An engine may raise its chunk for an image. Other steps keep to the stated one."""
        config, deployment, precautions, self._launched = self._config, self._deployment, self._precautions, launched
        asked_tokens = precautions.max_chunk_tokens or config.launch_chunk_tokens(self._device)
        chunk_tokens = min(launched.chunk_tokens, asked_tokens or launched.chunk_tokens)
        sizes = (config.max_context_tokens, chunk_tokens, config.prefill.min_chunk_tokens)
        self._wishes = Wishes(config.memory.floor, config.memory.kv, *sizes, on_cpu=self._device == "cpu")
        if precautions.room_bytes:
            said = f"an earlier boot did not fit, so this one has {precautions}"
            if launched.room_bytes > precautions.room_bytes * ROOMIER:
                deployment.lessons.keep_precautions("", Precautions())
                said += "; there is more memory now, so the next boot goes without"
            deployment.events.add("budget", said)

    def _caps(self, readings: Mapping[int, Reading]) -> tuple[int | None, ...]:
        return tuple(claim.cap_bytes for claim in self._claims(readings, self._config.memory.floor))

    def _claims(self, readings: Mapping[int, Reading], floor_bytes: int) -> tuple[Claim, ...]:
        claims = rooms.claims(readings, floor_bytes)
        return tuple(dataclasses.replace(claim, cap_bytes=None) for claim in claims) if self._observe else claims

    def _logits_budget(self, free_bytes: int, adapters: list[str]) -> int:
        engine, model = self._engine, self._blueprint.model.shape
        context_tokens = self._config.max_context_tokens or model.context_tokens
        if LOGITS in (pins := self._blueprint.hand_tuning.pins):
            return pins[LOGITS]
        if stated_bytes := self._config.prefill.max_logits_bytes:
            return stated_bytes
        if model.has_indexer and context_tokens:
            self._streams = "indexer" in adapters and model.family.startswith(engine.streamed_families)
            return rooms.logits_budget(engine.logits_bytes, self._wishes, context_tokens, free_bytes, self._streams)
        return engine.logits_bytes

    def _agree(self, hello: Hello, logits_bytes: int | None) -> Sizing:
        self._rounds.enter("agreeing on the KV cache")
        fingerprint = self._blueprint.fingerprint(self._device, hello.engine_version)
        sizing = Sizing(
            self._deployment, self._blueprint, self._wishes, fingerprint, self._precautions, logits_bytes, self._streams
        )
        while True:
            offers = self._rounds.gather(Offer)
            agreement, self._sizing = sizing.agree(offers), sizing
            if self._launched and agreement.kv_tokens and not offers[0].warmed_up:
                blocks, flag = state_blocks(offers, agreement.kv_tokens), self._engine.requests_flag
                at = dataclasses.replace(self._launched, requests=offers[0].engine.max_requests)
                require_state_blocks(self._precautions, at, blocks, flag, bool(self._stated_requests))
            self._rounds.answer(agreement)
            if not offers[0].provisional:
                return sizing
            self._rounds.enter("warming up under a ceiling for the KV cache")

    def _rehearse(self, sizing: Sizing, bounds: Bounds) -> None:
        costs = cost_models(sizing.offers)
        context_tokens = sizing.agreed.context_tokens if sizing.agreed else 0
        climbs = self._prober.run(
            lambda climbs: next_rehearsal(climbs, costs, bounds, context_tokens) if context_tokens else None
        )
        sizing.rehearsed([step for climb in climbs.values() for step in last_runs(climb.measured).values()])

    def _confirm(self, sizing: Sizing) -> Booted:
        deployment, confirmations = self._deployment, self._rounds.gather(Confirmation)
        budget, context_tokens = sizing.settle(confirmations)
        booted = Booted(
            deployment.hellos,
            sizing.offers,
            confirmations,
            budget,
            sizing.logits_bytes,
            context_tokens,
            deployment.report,
            deployment.report_path,
            sizing.fitted,
        )
        knobs = put_in_service(deployment, self._blueprint, self._group, booted).knobs
        # A pinned floor that the budget has no room for would put the allocator's cap under what a step needs.
        floor_bytes = min(knobs.floor_bytes, sizing.floor_bytes(budget)) if budget else knobs.floor_bytes
        claims = self._claims({rank: c.reading for rank, c in confirmations.items()}, floor_bytes)
        self._rounds.answer(Go(knobs, context_tokens, claims, sizing.served))
        return booted

    def _after_running_out(self, error: TidegateError) -> TidegateError:
        if self._launched is None:  # nothing makes the weights smaller
            return error
        sizing = self._sizing
        requests = sizing.offers[0].engine.max_requests if sizing else self._prober.requests
        progress = dataclasses.replace(
            self._launched,
            requests=None if self._stated_requests else requests,
            step=self._prober.running,
            spare_kv_bytes=sizing.spare_kv_bytes if sizing else None,
        )
        late_bytes = max(0, *sizing.late_bytes.values()) if sizing and isinstance(error, WarmUpTookMore) else 0
        precautions = after_running_out(self._precautions, progress, late_bytes)
        return Relaunch(error, precautions) if precautions else error


def put_in_service(deployment: Deployment, blueprint: Blueprint, group: Group, booted: Booted) -> Steering:
    """From what a boot found, this controller's or an earlier one's, to the deployment's figures and its steering."""
    deployment.budget, deployment.report, deployment.report_path = booted.budget, booted.report, booted.report_path
    deployment.kv_tokens = {rank: confirmed.kv_tokens for rank, confirmed in booted.confirmations.items()}
    deployment.context_tokens = booted.context_tokens
    deployment.steering = Steering(deployment, group, Learning(deployment, booted, group.steps), blueprint.hand_tuning)
    return deployment.steering
