"""One boot's budget, from the ranks' offers to the figures after warm-up, with its events and its report."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from tidegate.adapters.domain.steps import Probed
from tidegate.adapters.protocol.messages import Agreement, Confirmation, Offer
from tidegate.controller.boot.settings import BootSettings, Carryover
from tidegate.controller.budget import claims, neighbours, reports, warm_up
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import Budget, BudgetRequest
from tidegate.controller.budget.ledger import bytes_for, usual_margin_bytes
from tidegate.controller.budget.offers import probed_by_all, with_probed
from tidegate.controller.budget.probe_plan import STRIDE
from tidegate.controller.config.units import show_bytes, show_chunks
from tidegate.controller.errors import EngineFailure, Refusal
from tidegate.controller.state.board import Board
from tidegate.controller.state.snapshot import Sized


class Sizing:
    """In observe mode it works everything out, and then leaves the size to the engine."""

    report: reports.Report

    def __init__(
        self, settings: BootSettings, carryover: Carryover, board: Board, request: BudgetRequest, report: reports.Report
    ) -> None:
        """`report` says which boot this is, and has no offers yet."""
        self._settings, self._carryover, self._board, self.report = settings, carryover, board, report
        self._asked = self.request = request
        self._in_force = settings.mode != "observe"
        self.agreed: Budget | None = None
        self.capture_tokens = 0
        self.late_bytes: dict[int, int] = {}
        self.offers: Mapping[int, Offer] = {}
        self.report_path = ""

    def agree(self, offers: Mapping[int, Offer], last_late_bytes: int | None = None) -> Agreement:
        """After a provisional offer, call this again with the final one."""
        self.offers, events = offers, self._board.events
        try:
            budget = self.agreed = self._decide(last_late_bytes, self.agreed.kv_tokens if self.agreed else None)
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
            self._tell("take", f"a KV cache of {budget.kv_tokens:,} tokens: {budget.reason}")
            for warning in (*budget.warnings, *claims.page_cache_warnings(offers, budget.kv_tokens)):
                events.add("warning", warning)
        self.capture_tokens = warm_up.capture_tokens(self.offers, self.request, budget)
        return Agreement(
            budget.kv_tokens if self._in_force else None,
            max(rank.item("transient").bytes for rank in budget.ranks),
            self.capture_tokens,
            budget.state_slots,
            claims.address_tokens(budget, offers, self._board.snapshot.neighbours.lendable_bytes),
        )

    def rehearsed(self, probed: Probed) -> None:
        self.offers = with_probed(self.offers, probed)

    @property
    def spare_kv_bytes(self) -> int:
        """What the agreed cache could give up for a warm-up that needs more."""
        offer, budget = self.offers[0], self.agreed
        if budget is None or offer.provisional:  # under a ceiling, the cache is not there yet
            return 0
        kept_tokens = budget.kv_tokens if self.request.kv else self.request.context_tokens or budget.kv_tokens // STRIDE
        return min(rank.kv_bytes for rank in budget.ranks) - bytes_for(kept_tokens + offer.kv.spare_tokens, offer.kv)

    def settle(self, confirmations: Mapping[int, Confirmation]) -> tuple[Budget | None, int]:
        """Return the budget and the context. The budget is None only in observe mode, if nothing would fit."""
        budget, context_tokens = self.agreed, min(confirmed.context_tokens for confirmed in confirmations.values())
        if budget is None:
            return None, context_tokens
        if self._in_force:
            budget = self._after_warm_up(budget, confirmations, context_tokens)
            budget = self._with_room_for_others(budget)
            context_tokens = budget.context_tokens
        self._save_report()
        chunks = show_chunks(budget.chunk_tokens, budget.min_chunk_tokens)
        self._tell("serve", f"contexts of up to {budget.context_tokens:,} tokens, in chunks of {chunks}")
        return budget, context_tokens

    def _decide(self, late_bytes: int | None, ceiling_tokens: int | None) -> Budget:
        """What earlier launches have left never refuses a boot by itself."""
        late = {} if late_bytes is None else dict.fromkeys(self.offers, late_bytes)
        requests = list(self._requests())
        for request in requests:
            self.request = request  # a refusal's report has the last one that was tried
            with contextlib.suppress(Refusal):
                budget = agree(self.offers, request, late, ceiling_tokens)
                break
        else:
            budget = self._without_last_launch(ceiling_tokens)
        warnings = list(budget.warnings)
        if self.request.floor_bytes < requests[0].floor_bytes:
            warnings.append("no KV cache fits above the pinned floor_bytes, so prefills may be held")
        return dataclasses.replace(budget, warnings=tuple(warnings))

    def _requests(self) -> Iterator[BudgetRequest]:
        """Yield them from the most careful down, since a pinned size or a stated context may leave no memory over."""
        carryover = self._carryover if self._in_force else Carryover()
        floor_bytes, usual_bytes = self._asked.floor_bytes, usual_margin_bytes(0)
        for floor in dict.fromkeys((max(int(carryover.pins.get("floor_bytes") or 0), floor_bytes), floor_bytes)):
            added_bytes = carryover.precautions.added_margin_bytes
            while added_bytes >= usual_bytes:
                yield dataclasses.replace(self._asked, floor_bytes=floor, added_margin_bytes=added_bytes)
                added_bytes //= 2
            yield dataclasses.replace(self._asked, floor_bytes=floor)

    def _without_last_launch(self, ceiling_tokens: int | None) -> Budget:
        probed = probed_by_all(self.offers)
        offers = with_probed(self.offers, probed and dataclasses.replace(probed, served=()))
        budget, self.offers = agree(offers, self.request, None, ceiling_tokens), offers
        warning = "this does not fit if warm-up and steps again take what they took in the last launch"
        return dataclasses.replace(budget, warnings=(*budget.warnings, warning))

    def _after_warm_up(self, agreed: Budget, confirmations: Mapping[int, Confirmation], engine_tokens: int) -> Budget:
        for rank, confirmed in confirmations.items():
            if confirmed.kv_tokens != agreed.kv_tokens:
                raise EngineFailure(
                    f"rank {rank} allocated {confirmed.kv_tokens:,} KV tokens, not the agreed {agreed.kv_tokens:,}"
                )
        self.late_bytes = warm_up.late_bytes(self.offers, confirmations, agreed.state_slots)
        self._record(agreed)
        try:
            if engine_tokens < (self.request.context_tokens or 0):
                raise Refusal(f"max_context_tokens: with this KV cache the engine takes only {engine_tokens:,} tokens")
            agreed = dataclasses.replace(agreed, context_tokens=min(agreed.context_tokens, engine_tokens))
            budget = warm_up.settle(self.offers, self.request, agreed, confirmations, self.capture_tokens)
        except Refusal as refusal:
            raise self._reported(refusal) from None
        self._record(budget)
        if budget.kv_tokens != agreed.kv_tokens:
            self._tell("take", f"a KV cache of {budget.kv_tokens:,} tokens, now that its cost and warm-up are measured")
        if given_up := warm_up.concessions(agreed, budget):
            late_bytes = max(self.late_bytes.values())
            cause = f"warm-up took {show_bytes(late_bytes)} more" if late_bytes > 0 else "rehearsed steps took more"
            self._board.events.add("warning", f"{cause} than planned, which lowers {', '.join(given_up)}")
        return budget

    def _with_room_for_others(self, budget: Budget) -> Budget:
        tokens = neighbours.shared_context_tokens(budget, self._board.snapshot.neighbours)
        if self.request.context_tokens or budget.pinned or tokens == budget.context_tokens:
            return budget
        self._tell("take", "a shorter context, which leaves room for the other models; max_context_tokens sets another")
        self._record(budget := dataclasses.replace(budget, context_tokens=tokens))
        return budget

    def _tell(self, verb: str, message: str) -> None:
        if self._in_force:
            self._board.events.add("budget", message)
        else:
            self._board.events.add("observe", f"would {verb} {message}")

    def _record(self, budget: Budget) -> None:
        sizes = (budget.kv_tokens, budget.context_tokens, budget.chunk_tokens, budget.min_chunk_tokens)
        self.report = dataclasses.replace(self.report, outcome=reports.Outcome(*sizes, tuple(self.late_bytes.values())))

    def _save_report(self) -> None:
        launched_tokens = min(offer.model_context_tokens for offer in self.offers.values())
        model_tokens = self._settings.model.context_tokens if self._settings.request.context_tokens else None
        self.report = dataclasses.replace(
            self.report,
            model_context_tokens=max(launched_tokens, model_tokens or 0),
            request=self.request,
            offers=tuple(self.offers.values()),
        )
        try:
            self.report_path = str(reports.save(self.report, self._settings.state_folder))
        except (OSError, ValueError) as error:
            self._board.events.add("warning", f"the boot report is not saved: {error}")

    def _reported(self, refusal: Refusal) -> Refusal:
        self.report = dataclasses.replace(self.report, refusal=str(refusal))
        self._save_report()
        path = self.report_path
        if not path or isinstance(refusal, warm_up.WarmUpTookMore):
            return refusal
        return Refusal(*refusal.problems, f"`tidegate plan {path}` tries other settings")
