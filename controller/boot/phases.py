"""The controller's side of a boot, from started workers to a serving engine."""

import dataclasses
from collections.abc import Callable, Mapping

from tidegate.adapters.cost.transient import last_runs
from tidegate.adapters.memory.boot_guard import breach_after_load
from tidegate.adapters.memory.exhaustion import denied_bytes
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.messages import (
    Allowance,
    Caps,
    Claim,
    Confirmation,
    Go,
    Hello,
    Knobs,
    Loaded,
    Loading,
    Offer,
    Question,
    Reading,
    Terms,
)
from tidegate.controller.boot import adapter_check, terms
from tidegate.controller.boot.barrier import BootBarrier, Views
from tidegate.controller.boot.probing import Prober
from tidegate.controller.boot.settings import BootSettings, Earlier
from tidegate.controller.boot.sizing import Logits, Sizing
from tidegate.controller.budget import rooms
from tidegate.controller.budget.agreement import state_blocks
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.budget.offers import cost_models
from tidegate.controller.budget.precautions import (
    Precautions,
    Progress,
    Relaunch,
    after_running_out,
    require_state_blocks,
)
from tidegate.controller.budget.probe_plan import Bounds, next_shape
from tidegate.controller.budget.refit import WarmUpTookMore
from tidegate.controller.budget.rehearsal import next_rehearsal
from tidegate.controller.budget.shares import shares
from tidegate.controller.cluster.group import Group
from tidegate.controller.config.units import show_bytes
from tidegate.controller.errors import EngineFailure, Lost, Refusal, TidegateError
from tidegate.controller.state.board import Board
from tidegate.controller.state.checkpoint import Booted
from tidegate.controller.state.snapshot import Engine

PROBE_BUDGET_S = {"cpu": 10, "cuda": 120}
ROOMIER = 1.1  # with so much more memory than a boot that ran out, its precautions are dropped


class Misfit(TidegateError):
    """The build has every symbol for a lever, and other insides. Without that lever, it may serve."""

    def __init__(self, cause: EngineFailure, lever: Lever) -> None:
        super().__init__(str(cause))
        self.cause, self.lever = cause, lever


class Boot:
    _request: BudgetRequest

    def __init__(
        self, settings: BootSettings, earlier: Earlier, board: Board, group: Group, check_commands: Callable[[], None]
    ) -> None:
        self._settings, self._earlier, self._board = settings, earlier, board
        self._precautions, self._floor_bytes = earlier.precautions, settings.request.floor_bytes
        self._terms = Terms(settings.mode, levers=())  # until the ranks have said what they lack
        self._barrier = BootBarrier(board, group, settings.timeout_s, check_commands)
        self._prober = Prober(self._barrier, board.events, self._floor_bytes)
        self._launched: Progress | None = None  # once the weights are in
        self._streams = False  # whether the logits budget is a streaming indexer's, and Tidegate's to choose
        self._sizing: Sizing | None = None

    def run(self, first_knobs: Callable[[Booted], Knobs]) -> Booted:
        """Raises `Relaunch` if other launch settings may get further, and `Misfit` if fewer levers may."""
        try:
            return self._run(first_knobs)
        except (EngineFailure, WarmUpTookMore) as error:
            others_may_be_to_blame = isinstance(error, Lost) or self._earlier.has_daemon
            if self._launched is None and self._precautions.room_bytes and not others_may_be_to_blame:
                self._earlier.lessons.keep_precautions("", Precautions())  # the engine may not take them
            if Lever.KV not in self._terms.levers:
                raise
            if isinstance(error, EngineFailure) and not error.out_of_memory:
                if error.misfit and (self._settings.mode == "auto" or error.misfit == Lever.RESIZE):
                    raise Misfit(error, error.misfit) from None
                raise
            raise self._after_running_out(error) from None

    def _run(self, first_knobs: Callable[[Booted], Knobs]) -> Booted:
        hello = self._check_adapters()
        self._barrier.enter("loading the weights")
        booted = self._budget(hello, first_knobs) if self._terms.budgets else self._leave_to_engine(first_knobs)
        self._barrier.enter("starting the endpoint")
        self._barrier.until(self._serves)
        return booted

    def _serves(self, views: Views) -> bool:
        """Guard the floor through the engine's own first requests too, which may still compile kernels."""
        samples = self._board.snapshot.samples()
        if views[0].serving and len(samples) == self._settings.layout.world_size:
            return True
        for rank, (sample, _) in samples.items():
            cause = breach_after_load(sample.reading, min(self._floor_bytes, sample.knobs.floor_bytes))
            if cause and self._caps_ranks:
                raise EngineFailure(f"rank {rank}: {cause}", out_of_memory=True)
        return False

    def _budget(self, hello: Hello, first_knobs: Callable[[Booted], Knobs]) -> Booted:
        bounds = self._await_weights(adapter_check.adapter_names(hello))
        if Lever.PROBE in self._terms.levers:
            self._barrier.enter("probing what a prefill costs")
            self._prober.run(lambda probings: next_shape(probings, bounds))
        try:
            sizing = self._agree(hello, bounds.logits_bytes)
        except Refusal as refusal:
            if self._settings.model.has_indexer and (bounds.logits_bytes or 0) > rooms.SMALLEST_LOGITS_BYTES:
                said = f"the indexer's logits take up to {show_bytes(bounds.logits_bytes or 0)} of the transient"
                raise Refusal(*refusal.problems, f"{said}; prefill.max_logits_bytes lowers that") from None
            raise
        self._barrier.enter("allocating the KV cache and warming up")
        if sizing.offers[0].engine.rehearses:
            self._rehearse(sizing, bounds)
        return self._confirm(sizing, first_knobs)

    def _leave_to_engine(self, first_knobs: Callable[[Booted], Knobs]) -> Booted:
        self._cap_loads(until=Confirmation)
        confirmations = self._barrier.gather(Confirmation)
        readings = {rank: confirmed.reading for rank, confirmed in confirmations.items()}
        kv_tokens = min(confirmed.kv_tokens for confirmed in confirmations.values())
        context_tokens = min(confirmed.context_tokens for confirmed in confirmations.values())
        terms.require_context(self._settings, self._terms, kv_tokens, context_tokens)
        said = f"the engine has made a KV cache of {kv_tokens:,} tokens, for contexts of up to {context_tokens:,}"
        self._board.events.add("budget", said)
        if (settled := terms.after_warm_up(self._terms, readings)) != self._terms:
            kept = show_bytes(settled.floor_bytes)
            self._board.events.add("warning", f"it has left less than memory.floor, so the floor in force is {kept}")
        hellos, logits_bytes = self._board.snapshot.engine.hellos, settled.logits_bytes
        booted = Booted(hellos, {}, confirmations, None, logits_bytes, context_tokens, None, "", terms=settled)
        knobs = first_knobs(booted)
        claims = self._claims(readings, min(knobs.floor_bytes, settled.floor_bytes))
        self._barrier.answer(Go(knobs, context_tokens, claims, (), settled.levers))
        return booted

    def _check_adapters(self) -> Hello:
        engine = self._settings.engine.name
        self._barrier.enter(f"starting {engine} and loading the adapters")
        self._board.post(engine=Engine(hellos := self._barrier.gather(Hello)))
        agreed = self._terms = terms.decide(self._settings, hellos, self._earlier.misfits)
        hellos = {rank: adapter_check.without(hello, agreed.idle_adapters) for rank, hello in hellos.items()}
        adapter_check.require_alike(hellos, engine)
        self._board.post(engine=Engine(hellos, terms=agreed))
        names, version = adapter_check.adapter_names(hellos[0]), hellos[0].engine_version
        self._board.events.add("adapters", f"every rank of {engine} {version} applied {', '.join(names)}")
        for note in self._board.snapshot.engine.notes:
            self._board.events.add("mode", note)
        for warning in terms.warnings(self._settings, agreed):
            self._board.events.add("warning", warning)
        self._barrier.await_weight_daemons()
        self._barrier.answer(agreed)
        return hellos[0]

    def _cap_loads(self, until: type[Question]) -> None:
        while loading := self._barrier.gather(Loading, unless=until):  # once more for a draft model
            caps = self._caps({rank: asked.reading for rank, asked in loading.items()})
            self._barrier.answer(Caps(self._floor_bytes if self._caps_ranks else 0, caps))

    def _await_weights(self, adapters: list[str]) -> Bounds:
        floor_bytes = self._floor_bytes
        self._cap_loads(until=Loaded)
        loaded = self._barrier.gather(Loaded)
        readings = {rank: asked.reading for rank, asked in loaded.items()}
        rank, share = min(shares(readings, floor_bytes).items(), key=lambda item: item[1].free_bytes)
        if share.free_bytes <= 0 and self._caps_ranks:
            raise Refusal(
                f"with the weights loaded, rank {rank} is {show_bytes(-share.free_bytes)} past its floor: of "
                f"{show_bytes(share.total_bytes)}, it holds {show_bytes(readings[rank].reserved_bytes)}, others hold "
                f"{show_bytes(share.non_torch_bytes)}, and memory.floor keeps {show_bytes(share.floor_bytes)} free"
            )
        free_bytes = share.free_bytes if share.free_bytes > 0 else readings[rank].available_bytes
        self._note_launch(Progress(free_bytes, loaded[0].chunk_tokens, stated_requests=self._settings.stated_requests))
        bounded = "logits" in adapters and Lever.LOGITS in self._terms.levers
        logits_bytes = self._logits_budget(free_bytes, adapters) if bounded else None
        self._barrier.answer(Allowance(free_bytes, logits_bytes, self._caps(readings)))
        too_large = tuple(step.shape for step in self._precautions.too_large)
        seconds, compiles = PROBE_BUDGET_S[self._settings.device], self._settings.device == "cuda"
        return Bounds(floor_bytes, loaded[0].chunk_tokens, seconds, logits_bytes, too_large, compiles)

    def _note_launch(self, launched: Progress) -> None:
        """An engine may raise its chunk for an image. Other steps keep to the stated one."""
        precautions, self._launched = self._precautions, launched
        asked_tokens = precautions.max_chunk_tokens or self._settings.chunk_tokens
        chunk_tokens = min(launched.chunk_tokens, asked_tokens or launched.chunk_tokens)
        self._request = dataclasses.replace(self._settings.request, max_chunk_tokens=chunk_tokens)
        if precautions.room_bytes:
            said = f"an earlier boot did not fit, so this one has {precautions}"
            if launched.room_bytes > precautions.room_bytes * ROOMIER:
                self._earlier.lessons.keep_precautions("", Precautions())
                said += "; there is more memory now, so the next boot goes without"
            self._board.events.add("budget", said)

    @property
    def _caps_ranks(self) -> bool:
        return Lever.CAP in self._terms.levers

    def _caps(self, readings: Mapping[int, Reading]) -> tuple[int | None, ...]:
        return tuple(claim.cap_bytes for claim in self._claims(readings, self._floor_bytes))

    def _claims(self, readings: Mapping[int, Reading], floor_bytes: int) -> tuple[Claim, ...]:
        claims = rooms.claims(readings, floor_bytes)
        return claims if self._caps_ranks else tuple(dataclasses.replace(claim, cap_bytes=None) for claim in claims)

    def _logits_budget(self, free_bytes: int, adapters: list[str]) -> int:
        engine, model = self._settings.engine, self._settings.model
        context_tokens = self._request.context_tokens or model.context_tokens
        if stated := self._settings.stated_logits:
            return stated.size_bytes
        if model.has_indexer and context_tokens:
            self._streams = "indexer" in adapters and model.family.startswith(engine.streamed_families)
            return rooms.logits_budget(engine.logits_bytes, self._request, context_tokens, free_bytes, self._streams)
        return engine.logits_bytes

    def _agree(self, hello: Hello, logits_bytes: int | None) -> Sizing:
        self._barrier.enter("agreeing on the KV cache")
        logits = Logits(logits_bytes, self._streams)
        sizing = Sizing(self._settings, self._earlier, self._board, self._request, hello.engine_version, logits)
        while True:
            offers = self._barrier.gather(Offer)
            agreement, self._sizing = sizing.agree(offers), sizing
            if self._launched and agreement.kv_tokens and not offers[0].warmed_up:
                blocks, flag = state_blocks(offers, agreement.kv_tokens), self._settings.engine.requests_flag
                at = dataclasses.replace(self._launched, requests=offers[0].engine.max_requests)
                require_state_blocks(self._precautions, at, blocks, flag, bool(self._settings.stated_requests))
            self._barrier.answer(agreement)
            if not offers[0].provisional:
                return sizing
            self._barrier.enter("warming up under a ceiling for the KV cache")

    def _rehearse(self, sizing: Sizing, bounds: Bounds) -> None:
        costs = cost_models(sizing.offers)
        context_tokens = sizing.agreed.context_tokens if sizing.agreed else 0
        probings = self._prober.run(
            lambda probings: next_rehearsal(probings, costs, bounds, context_tokens) if context_tokens else None
        )
        sizing.rehearsed([step for probing in probings.values() for step in last_runs(probing.measured).values()])

    def _confirm(self, sizing: Sizing, first_knobs: Callable[[Booted], Knobs]) -> Booted:
        confirmations = self._barrier.gather(Confirmation)
        budget, context_tokens = sizing.settle(confirmations)
        if (settled := terms.for_cache(self._terms, confirmations)) != self._terms:
            self._terms = settled
            self._board.events.add("mode", f"the KV cache keeps its size: {settled.off[-1].reason}")
        booted = Booted(
            self._board.snapshot.engine.hellos,
            sizing.offers,
            confirmations,
            budget,
            sizing.logits_bytes,
            context_tokens,
            sizing.report,
            sizing.report_path,
            sizing.fitted,
            self._terms,
        )
        knobs = first_knobs(booted)
        # A pinned floor that the budget has no room for would put the allocator's cap under what a step needs.
        floor_bytes = min(knobs.floor_bytes, sizing.floor_bytes(budget)) if budget else knobs.floor_bytes
        claims = self._claims({rank: c.reading for rank, c in confirmations.items()}, floor_bytes)
        self._barrier.answer(Go(knobs, context_tokens, claims, sizing.served, self._terms.levers))
        return booted

    def _after_running_out(self, error: TidegateError) -> TidegateError:
        if self._launched is None:  # nothing makes the weights smaller
            return error
        sizing = self._sizing
        requests = sizing.offers[0].engine.max_requests if sizing else self._prober.requests
        progress = dataclasses.replace(
            self._launched,
            requests=None if self._settings.stated_requests else requests,
            step=self._prober.running,
            spare_kv_bytes=sizing.spare_kv_bytes if sizing else None,
            denied_bytes=denied_bytes(str(error)),
        )
        late_bytes = max(0, *sizing.late_bytes.values()) if sizing and isinstance(error, WarmUpTookMore) else 0
        precautions = after_running_out(self._precautions, progress, late_bytes)
        return Relaunch(error, precautions) if precautions else error
