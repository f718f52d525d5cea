"""One boot's budget, from the ranks' offers to the figures after warm-up, with its events and its report."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

from tidegate.adapters.messages import Agreement, Confirmation, Measurement, Offer
from tidegate.adapters.step_log import merged
from tidegate.controller.budget import reports, rooms
from tidegate.controller.budget.agreement import agree, capture_tokens, streamed_logits_bytes, with_shorter_context
from tidegate.controller.budget.fitting import Budget, Wishes
from tidegate.controller.budget.ledger import bytes_for
from tidegate.controller.budget.offers import with_probe
from tidegate.controller.budget.refit import cause, concessions, late_bytes, refit
from tidegate.controller.deployment import Deployment
from tidegate.controller.errors import EngineFailure, Refusal
from tidegate.controller.preflight import Blueprint
from tidegate.controller.recovery.incidents import careful
from tidegate.controller.recovery.journal import Fitted
from tidegate.controller.recovery.precautions import Precautions
from tidegate.controller.units import show_bytes, show_chunks


class Sizing:
    """In observe mode it works everything out, and then leaves the size to the engine."""

    _report: reports.Report

    def __init__(
        self,
        deployment: Deployment,
        blueprint: Blueprint,
        wishes: Wishes,
        fingerprint: str,
        precautions: Precautions,
        logits_bytes: int | None = None,
        streams: bool = False,
    ) -> None:
        self._deployment, self._blueprint = deployment, blueprint
        self._asked = self._wishes = wishes
        self._fingerprint = fingerprint
        self._observe = deployment.config.memory.mode == "observe"
        self._last_late_bytes = reports.last_late_bytes(blueprint.state_folder, fingerprint)
        self._precautions = precautions
        self._probed_logits_bytes, self._lowered_logits_bytes, self._streams = logits_bytes, 0, streams
        self._time = reports.now()  # names the report, so each save replaces the last
        self.agreed: Budget | None = None
        self.served = tuple[Measurement, ...]()
        self.late_bytes: dict[int, int] = {}
        self.offers: Mapping[int, Offer] = {}

    def agree(self, offers: Mapping[int, Offer]) -> Agreement:
        """After a provisional offer, call this again with the final one."""
        offers, events = with_probe(offers, too_large=self._precautions.too_large), self._deployment.events
        if self._streams and self._probed_logits_bytes and offers[0].probed:
            self._lowered_logits_bytes = streamed_logits_bytes(offers, self._asked, self._probed_logits_bytes)
        if lowered_bytes := self._lowered_logits_bytes:
            events.add(
                "budget", f"the indexer streams its logits in {show_bytes(lowered_bytes)}, to keep the chunk large"
            )
        self.served = self._deployment.lessons.steps(self._steps_key)
        self.offers = with_probe(offers, logits_bytes=lowered_bytes, served=self.served)
        self._start_report()
        ceiling_tokens = self.agreed.kv_tokens if self.agreed else None
        try:
            budget = self.agreed = self._decide(ceiling_tokens)
        except Refusal as refusal:
            reported = self._reported(refusal)
            if not self._observe:
                raise reported from None
            self.agreed = None
            events.add("observe", f"would refuse to boot: {reported}")
            return Agreement(None, 0)
        self._save_report()  # the boot may not outlive the allocation
        if not offers[0].provisional:
            self._deployment.budget = budget
            said = f"a KV cache of {budget.kv_tokens:,} tokens: {budget.reason}"
            events.add(*(("observe", f"would take {said}") if self._observe else ("budget", said)))
            for warning in (*budget.warnings, *rooms.page_cache_warnings(offers, budget.kv_tokens)):
                events.add("warning", warning)
        transient_bytes = max(rank.item("transient").bytes for rank in budget.ranks)
        kv_tokens = None if self._observe else budget.kv_tokens
        chunk_tokens = capture_tokens(self.offers, self._wishes, budget)
        return Agreement(kv_tokens, transient_bytes, chunk_tokens, budget.state_slots, lowered_bytes)

    def rehearsed(self, steps: Sequence[Measurement]) -> None:
        self.served = merged(self.served, steps)
        self.offers = with_probe(self.offers, served=self.served)
        self._deployment.lessons.keep_steps(self._steps_key, self.served)
        self._report = self._deployment.report = dataclasses.replace(self._report, offers=tuple(self.offers.values()))

    @property
    def logits_bytes(self) -> int | None:
        return self._lowered_logits_bytes or self._probed_logits_bytes

    @property
    def _steps_key(self) -> str:
        return f"{self._fingerprint}-{self.logits_bytes or 0}"

    @property
    def fitted(self) -> Fitted:
        return Fitted(self._wishes, self.late_bytes, self._steps_key)

    @property
    def spare_kv_bytes(self) -> int:
        """What the agreed cache could give up for a warm-up that needs more."""
        offer, budget = self.offers[0], self.agreed
        if budget is None or offer.provisional:  # under a ceiling, the cache is not there yet
            return 0
        kept_tokens = budget.kv_tokens if self._wishes.kv else self._wishes.context_tokens or budget.kv_tokens // 4
        return min(rank.kv_bytes for rank in budget.ranks) - bytes_for(kept_tokens + offer.kv.spare_tokens, offer.kv)

    def floor_bytes(self, budget: Budget) -> int:
        """What that budget really leaves free."""
        return rooms.floor_left(budget, self.offers, self._wishes.floor_bytes)

    def settle(self, confirmations: Mapping[int, Confirmation]) -> tuple[Budget | None, int]:
        """With the context that the engine accepts. The budget is None only in observe mode, if nothing would fit."""
        budget, context_tokens = self.agreed, min(confirmed.context_tokens for confirmed in confirmations.values())
        if budget is None:
            return None, context_tokens
        if not self._observe:
            budget = self._refit(budget, confirmations, context_tokens)
            context_tokens = budget.context_tokens
        self._save_report()
        chunks = show_chunks(budget.chunk_tokens, budget.min_chunk_tokens)
        said = f"contexts of up to {budget.context_tokens:,} tokens, in chunks of {chunks}"
        self._deployment.events.add(*(("observe", f"would serve {said}") if self._observe else ("budget", said)))
        return budget, context_tokens

    def _decide(self, ceiling_tokens: int | None) -> Budget:
        """The last boot's figure may have been another process's doing, so it never refuses a boot by itself."""
        deployment = self._deployment
        caution = 0 if self._observe else deployment.journal.caution
        pins = {} if self._observe else deployment.pins.values
        floors = dict.fromkeys((max(pins.get("floor_bytes") or 0, self._asked.floor_bytes), self._asked.floor_bytes))
        late = self._last_late_bytes
        if more_bytes := self._precautions.warm_up_bytes:
            late = {rank: max(more_bytes, late.get(rank, 0)) for rank in self.offers}
        bases = (dataclasses.replace(self._asked, floor_bytes=floor_bytes) for floor_bytes in floors)
        for wishes in (
            own for base in bases for own in careful(base, self.offers, caution, bool(pins.get("chunk_tokens")))
        ):
            self._wishes, self._report = wishes, dataclasses.replace(self._report, wishes=wishes)
            with contextlib.suppress(Refusal):
                budget = agree(self.offers, wishes, late, ceiling_tokens)
                break
        else:
            budget = self._last_resort(max(late.values(), default=0), ceiling_tokens)
        if self._wishes.floor_bytes < max(floors) and not self.offers[0].provisional:
            deployment.events.add("warning", "no KV cache fits above the pinned floor_bytes, so prefills may be held")
        if caution and not self.offers[0].provisional:
            margin = show_bytes(max(0, self._wishes.floor_bytes - max(floors)))
            said = f"chunks of at most {budget.chunk_tokens:,} tokens, and {margin} kept free beside the floor"
            deployment.events.add("budget", f"more careful after running out of memory: {said}")
        return budget

    def _last_resort(self, late_bytes: int, ceiling_tokens: int | None) -> Budget:
        if self.served:
            self.served, self.offers = (), with_probe(self.offers, served=())
            self._report = self._deployment.report = dataclasses.replace(
                self._report, offers=tuple(self.offers.values())
            )
            budget = self._decide(ceiling_tokens)
            warning = "this does not fit if steps again take what they took in the last launch"
            return dataclasses.replace(budget, warnings=(*budget.warnings, warning))
        try:
            budget = agree(self.offers, self._wishes, None, ceiling_tokens)
            warning = f"this does not fit if warm-up again takes {show_bytes(late_bytes)} more than planned"
        except Refusal:
            if (shorter := with_shorter_context(self.offers, self._wishes, ceiling_tokens)) is None:
                raise
            budget, self._wishes = agree(self.offers, shorter, None, ceiling_tokens), shorter
            budget = dataclasses.replace(budget, reason="as much as max_context_tokens needs")
            warning = (
                f"the context is {budget.context_tokens:,} tokens, not {self._asked.context_tokens:,}: the probe could "
                "not run a longer one, and its estimate does not fit; the next boot goes by what real steps have taken"
            )
        return dataclasses.replace(budget, warnings=(*budget.warnings, warning))

    def _refit(self, agreed: Budget, confirmations: Mapping[int, Confirmation], engine_tokens: int) -> Budget:
        for rank, confirmed in confirmations.items():
            if confirmed.kv_tokens != agreed.kv_tokens:
                raise EngineFailure(
                    f"rank {rank} allocated {confirmed.kv_tokens:,} KV tokens, not the agreed {agreed.kv_tokens:,}"
                )
        late = self.late_bytes = late_bytes(self.offers, confirmations, self._wishes.on_cpu, agreed.state_slots)
        self._record(agreed, late)
        try:
            if engine_tokens < (self._wishes.context_tokens or 0):
                raise Refusal(f"max_context_tokens: with this KV cache the engine takes only {engine_tokens:,} tokens")
            agreed = dataclasses.replace(agreed, context_tokens=min(agreed.context_tokens, engine_tokens))
            budget = refit(self.offers, self._wishes, agreed, late)
        except Refusal as refusal:
            raise self._reported(refusal) from None
        self._record(budget, late)
        if given_up := concessions(agreed, budget):
            said = f"{cause(max(late.values()))} than planned, which lowers {', '.join(given_up)}"
            self._deployment.events.add("warning", f"{said}; the next boot makes the KV cache smaller instead")
        return budget

    def _start_report(self) -> None:
        config, launched_tokens = self._deployment.config, min(o.model_context_tokens for o in self.offers.values())
        model_tokens = self._blueprint.model.shape.context_tokens if config.max_context_tokens else None
        self._report = self._deployment.report = reports.Report(
            time=self._time,
            name=config.deployment_name,
            engine=config.engine,
            engine_version=self._deployment.hellos[0].engine_version,
            model=config.model,
            model_context_tokens=max(launched_tokens, model_tokens or 0),
            fingerprint=self._fingerprint,
            wishes=self._wishes,
            offers=tuple(self.offers.values()),
        )

    def _record(self, budget: Budget, late: Mapping[int, int]) -> None:
        sizes = (budget.kv_tokens, budget.context_tokens, budget.chunk_tokens, budget.min_chunk_tokens)
        self._report = dataclasses.replace(self._report, outcome=reports.Outcome(*sizes, tuple(late.values())))

    def _save_report(self) -> None:
        try:
            self._deployment.report_path = str(reports.save(self._report, self._blueprint.state_folder))
        except OSError as error:
            self._deployment.events.add("warning", f"the boot report is not saved: {error}")

    def _reported(self, refusal: Refusal) -> Refusal:
        self._report = dataclasses.replace(self._report, refusal=str(refusal))
        self._save_report()
        path = self._deployment.report_path
        return type(refusal)(*refusal.problems, f"`tidegate plan {path}` tries other settings") if path else refusal
