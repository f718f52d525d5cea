"""One boot's budget, from the ranks' offers to the figures after warm-up, with its events and its report."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

from tidegate.adapters.cost.step_log import merged
from tidegate.adapters.protocol.messages import Agreement, Confirmation, Measurement, Offer
from tidegate.controller.boot.settings import BootSettings, Earlier
from tidegate.controller.budget import reports, rooms
from tidegate.controller.budget.after_oom import smaller_requests
from tidegate.controller.budget.agreement import agree, capture_tokens, streamed_logits_bytes
from tidegate.controller.budget.fitting import Budget, BudgetRequest
from tidegate.controller.budget.ledger import bytes_for
from tidegate.controller.budget.offers import with_probe
from tidegate.controller.budget.refit import cause, concessions, late_bytes, refit
from tidegate.controller.config.units import show_bytes, show_chunks
from tidegate.controller.errors import EngineFailure, Refusal
from tidegate.controller.state.board import Board
from tidegate.controller.state.checkpoint import Fitted
from tidegate.controller.state.snapshot import Sized


@dataclasses.dataclass(frozen=True)
class Logits:
    probed_bytes: int | None = None  # the budget that the probe ran with
    streams: bool = False  # then it may still be lowered


class Sizing:
    """In observe mode it works everything out, and then leaves the size to the engine."""

    report: reports.Report

    def __init__(
        self,
        settings: BootSettings,
        earlier: Earlier,
        board: Board,
        request: BudgetRequest,
        engine_version: str,
        logits: Logits,
    ) -> None:
        self._settings, self._earlier, self._board, self._engine_version = settings, earlier, board, engine_version
        self._asked = self._request = request
        self._fingerprint = settings.fingerprint(engine_version)
        self._in_force = settings.mode != "observe"
        self._last_late_bytes = reports.last_late_bytes(settings.state_folder, self._fingerprint)
        self._precautions = earlier.precautions
        self._probed_logits_bytes, self._lowered_logits_bytes, self._streams = logits.probed_bytes, 0, logits.streams
        self._time = reports.now()  # names the report, so each save replaces the last
        self.agreed: Budget | None = None
        self.served = tuple[Measurement, ...]()
        self.late_bytes: dict[int, int] = {}
        self.offers: Mapping[int, Offer] = {}
        self.report_path = ""

    def agree(self, offers: Mapping[int, Offer]) -> Agreement:
        """After a provisional offer, call this again with the final one."""
        offers, events = with_probe(offers, too_large=self._precautions.too_large), self._board.events
        if self._streams and self._probed_logits_bytes and offers[0].probed:
            self._lowered_logits_bytes = streamed_logits_bytes(offers, self._asked, self._probed_logits_bytes)
        if lowered_bytes := self._lowered_logits_bytes:
            events.add(
                "budget", f"the indexer streams its logits in {show_bytes(lowered_bytes)}, to keep the chunk large"
            )
        self.served = self._earlier.lessons.steps(self._steps_key)
        self.offers = with_probe(offers, logits_bytes=lowered_bytes, served=self.served)
        self._start_report()
        ceiling_tokens = self.agreed.kv_tokens if self.agreed else None
        try:
            budget = self.agreed = self._decide(ceiling_tokens)
        except Refusal as refusal:
            reported = self._reported(refusal)
            if self._in_force:
                raise reported from None
            self.agreed = None
            events.add("observe", f"would refuse to boot: {reported}")
            return Agreement(None, 0)
        self._save_report()  # the boot may not outlive the allocation
        if not offers[0].provisional:
            self._board.post(sized=Sized(budget, self.report, self.report_path))
            said = f"a KV cache of {budget.kv_tokens:,} tokens: {budget.reason}"
            events.add(*(("budget", said) if self._in_force else ("observe", f"would take {said}")))
            for warning in (*budget.warnings, *rooms.page_cache_warnings(offers, budget.kv_tokens)):
                events.add("warning", warning)
        transient_bytes = max(rank.item("transient").bytes for rank in budget.ranks)
        kv_tokens = budget.kv_tokens if self._in_force else None
        chunk_tokens = capture_tokens(self.offers, self._request, budget)
        most_tokens = rooms.most_kv_tokens(budget, offers, with_transient=True)
        return Agreement(kv_tokens, transient_bytes, chunk_tokens, budget.state_slots, lowered_bytes, most_tokens)

    def rehearsed(self, steps: Sequence[Measurement]) -> None:
        self.served = merged(self.served, steps)
        self.offers = with_probe(self.offers, served=self.served)
        self._earlier.lessons.keep_steps(self._steps_key, self.served)
        self.report = dataclasses.replace(self.report, offers=tuple(self.offers.values()))

    @property
    def logits_bytes(self) -> int | None:
        return self._lowered_logits_bytes or self._probed_logits_bytes

    @property
    def _steps_key(self) -> str:
        return f"{self._fingerprint}-{self.logits_bytes or 0}"

    @property
    def fitted(self) -> Fitted:
        return Fitted(self._request, self.late_bytes, self._steps_key)

    @property
    def spare_kv_bytes(self) -> int:
        """What the agreed cache could give up for a warm-up that needs more."""
        offer, budget = self.offers[0], self.agreed
        if budget is None or offer.provisional:  # under a ceiling, the cache is not there yet
            return 0
        kept_tokens = budget.kv_tokens if self._request.kv else self._request.context_tokens or budget.kv_tokens // 4
        return min(rank.kv_bytes for rank in budget.ranks) - bytes_for(kept_tokens + offer.kv.spare_tokens, offer.kv)

    def floor_bytes(self, budget: Budget) -> int:
        """What that budget really leaves free."""
        return rooms.floor_left(budget, self.offers, self._request.floor_bytes)

    def settle(self, confirmations: Mapping[int, Confirmation]) -> tuple[Budget | None, int]:
        """With the context that the engine accepts. The budget is None only in observe mode, if nothing would fit."""
        budget, context_tokens = self.agreed, min(confirmed.context_tokens for confirmed in confirmations.values())
        if budget is None:
            return None, context_tokens
        if self._in_force:
            budget = self._refit(budget, confirmations, context_tokens)
            context_tokens = budget.context_tokens
        self._save_report()
        chunks = show_chunks(budget.chunk_tokens, budget.min_chunk_tokens)
        said = f"contexts of up to {budget.context_tokens:,} tokens, in chunks of {chunks}"
        self._board.events.add(*(("budget", said) if self._in_force else ("observe", f"would serve {said}")))
        return budget, context_tokens

    def _decide(self, ceiling_tokens: int | None) -> Budget:
        """The last boot's figure may have been another process's doing, so it never refuses a boot by itself."""
        oom_deaths = self._earlier.oom_deaths if self._in_force else 0
        pins = self._earlier.pins if self._in_force else {}
        floors = dict.fromkeys((max(pins.get("floor_bytes") or 0, self._asked.floor_bytes), self._asked.floor_bytes))
        late = self._last_late_bytes
        if more_bytes := self._precautions.warm_up_bytes:
            late = {rank: max(more_bytes, late.get(rank, 0)) for rank in self.offers}
        bases = (dataclasses.replace(self._asked, floor_bytes=floor_bytes) for floor_bytes in floors)
        for request in (
            own
            for base in bases
            for own in smaller_requests(base, self.offers, oom_deaths, bool(pins.get("chunk_tokens")))
        ):
            self._request, self.report = request, dataclasses.replace(self.report, request=request)
            with contextlib.suppress(Refusal):
                budget = agree(self.offers, request, late, ceiling_tokens)
                break
        else:
            budget = self._last_resort(max(late.values(), default=0), ceiling_tokens)
        if self._request.floor_bytes < max(floors) and not self.offers[0].provisional:
            self._board.events.add("warning", "no KV cache fits above the pinned floor_bytes, so prefills may be held")
        if oom_deaths and not self.offers[0].provisional:
            margin = show_bytes(max(0, self._request.floor_bytes - max(floors)))
            said = f"chunks of at most {budget.chunk_tokens:,} tokens, and {margin} kept free beside the floor"
            self._board.events.add("budget", f"more careful after running out of memory: {said}")
        return budget

    def _last_resort(self, late_bytes: int, ceiling_tokens: int | None) -> Budget:
        if self.served:
            self.served, self.offers = (), with_probe(self.offers, served=())
            self.report = dataclasses.replace(self.report, offers=tuple(self.offers.values()))
            budget = self._decide(ceiling_tokens)
            warning = "this does not fit if steps again take what they took in the last launch"
            return dataclasses.replace(budget, warnings=(*budget.warnings, warning))
        budget = agree(self.offers, self._request, None, ceiling_tokens)
        warning = f"this does not fit if warm-up again takes {show_bytes(late_bytes)} more than planned"
        return dataclasses.replace(budget, warnings=(*budget.warnings, warning))

    def _refit(self, agreed: Budget, confirmations: Mapping[int, Confirmation], engine_tokens: int) -> Budget:
        for rank, confirmed in confirmations.items():
            if confirmed.kv_tokens != agreed.kv_tokens:
                raise EngineFailure(
                    f"rank {rank} allocated {confirmed.kv_tokens:,} KV tokens, not the agreed {agreed.kv_tokens:,}"
                )
        late = self.late_bytes = late_bytes(self.offers, confirmations, self._request.on_cpu, agreed.state_slots)
        self._record(agreed, late)
        try:
            if engine_tokens < (self._request.context_tokens or 0):
                raise Refusal(f"max_context_tokens: with this KV cache the engine takes only {engine_tokens:,} tokens")
            agreed = dataclasses.replace(agreed, context_tokens=min(agreed.context_tokens, engine_tokens))
            budget = refit(self.offers, self._request, agreed, late)
        except Refusal as refusal:
            raise self._reported(refusal) from None
        self._record(budget, late)
        if given_up := concessions(agreed, budget):
            said = f"{cause(max(late.values()))} than planned, which lowers {', '.join(given_up)}"
            self._board.events.add("warning", f"{said}; the next boot makes the KV cache smaller instead")
        return budget

    def _start_report(self) -> None:
        identity = self._board.snapshot.identity
        launched_tokens = min(offer.model_context_tokens for offer in self.offers.values())
        model_tokens = self._settings.model.context_tokens if self._settings.request.context_tokens else None
        self.report = reports.Report(
            time=self._time,
            name=identity.name,
            engine=identity.engine,
            engine_version=self._engine_version,
            model=identity.model,
            model_context_tokens=max(launched_tokens, model_tokens or 0),
            fingerprint=self._fingerprint,
            request=self._request,
            offers=tuple(self.offers.values()),
            stated_requests=self._settings.stated_requests,
        )

    def _record(self, budget: Budget, late: Mapping[int, int]) -> None:
        sizes = (budget.kv_tokens, budget.context_tokens, budget.chunk_tokens, budget.min_chunk_tokens)
        self.report = dataclasses.replace(self.report, outcome=reports.Outcome(*sizes, tuple(late.values())))

    def _save_report(self) -> None:
        try:
            self.report_path = str(reports.save(self.report, self._settings.state_folder))
        except OSError as error:
            self._board.events.add("warning", f"the boot report is not saved: {error}")

    def _reported(self, refusal: Refusal) -> Refusal:
        self.report = dataclasses.replace(self.report, refusal=str(refusal))
        self._save_report()
        path = self.report_path
        return type(refusal)(*refusal.problems, f"`tidegate plan {path}` tries other settings") if path else refusal
