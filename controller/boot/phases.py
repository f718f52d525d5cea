"""The controller's side of a boot, from started workers to a serving engine."""

import dataclasses
from collections.abc import Callable, Mapping

from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.memory.boot_guard import breach_after_load
from tidegate.adapters.nans import ladder
from tidegate.adapters.protocol.keeping import KeptState
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.messages import (
    Capabilities,
    Caps,
    Claim,
    Confirmation,
    Go,
    Hello,
    Knobs,
    Loaded,
    Loading,
    Question,
)
from tidegate.adapters.protocol.weights import REFUSAL
from tidegate.controller.boot import adapter_check, adoption, canary, granting
from tidegate.controller.boot.barrier import BootBarrier, Views
from tidegate.controller.boot.budgeting import Budgeting
from tidegate.controller.boot.fingerprint import fingerprint
from tidegate.controller.boot.settings import BootSettings, Carryover
from tidegate.controller.budget.claims import claims
from tidegate.controller.budget.held import as_if_cold
from tidegate.controller.budget.offers import probed_by_all
from tidegate.controller.budget.warm_up import WarmUpTookMore, readings_for_claims
from tidegate.controller.cluster.group import Group
from tidegate.controller.config.units import show_bytes
from tidegate.controller.errors import EngineFailure, Lost, TidegateError, WrongAnswers
from tidegate.controller.state.board import Board
from tidegate.controller.state.checkpoint import Booted
from tidegate.controller.state.references import References
from tidegate.controller.state.snapshot import Engine


class Misfit(TidegateError):
    """The build has every symbol for a lever, and other insides. Without that lever, it may serve."""

    def __init__(self, cause: EngineFailure, lever: Lever) -> None:
        super().__init__(str(cause))
        self.cause, self.lever = cause, lever


class Boot:
    def __init__(
        self,
        settings: BootSettings,
        carryover: Carryover,
        board: Board,
        group: Group,
        check_commands: Callable[[], None],
    ) -> None:
        self._settings, self._carryover, self._board = settings, carryover, board
        self._floor_bytes = settings.request.floor_bytes
        self._capabilities = Capabilities(settings.mode, levers=())  # until the ranks have said what they lack
        self._barrier = BootBarrier(board, group, settings.timeout_s, check_commands)
        self._group = group
        self._budgeting: Budgeting | None = None  # once the weights are in
        self._loaded: Mapping[int, Loaded] = {}

    def run(self, first_knobs: Callable[[Booted], Knobs]) -> Booted:
        """Boot the engine. Raise `Relaunch` if other launch settings may get further, `Misfit` if fewer levers may."""
        try:
            return self._run(first_knobs)
        except WrongAnswers:
            raise
        except (EngineFailure, WarmUpTookMore) as error:
            if ladder.CLIENT_MESSAGE in str(error):  # SGLang ends itself with the answer that its warm-up has got
                raise WrongAnswers("the engine's own warm-up request has got NaN logits") from None
            if REFUSAL in str(error):
                raise
            if self._carryover.adopts_cache:  # it had less memory than a cold boot, so nothing follows for those
                raise
            if self._carryover.precautions.is_untried and self._may_reject_its_sizes(error):
                self._carryover.lessons.keep(
                    self._settings.memory_fingerprint, self._carryover.precautions.margin_only()
                )
            if Lever.KV not in self._capabilities.levers:
                raise
            if isinstance(error, EngineFailure) and not error.out_of_memory:
                if error.misfit and (self._settings.mode == "auto" or error.misfit == Lever.RESIZE):
                    raise Misfit(error, error.misfit) from None
                raise
            if self._budgeting is None:  # nothing makes the weights smaller
                raise
            raise self._budgeting.after_running_out(error) from None

    def _run(self, first_knobs: Callable[[Booted], Knobs]) -> Booted:
        self._check_adapters()
        self._barrier.enter("weights", "loading the weights")
        booted = self._budget(first_knobs) if self._capabilities.budgets else self._leave_to_engine(first_knobs)
        self._barrier.enter("endpoint", "starting the endpoint")
        self._barrier.until(self._serves)
        if not self._carryover.specs[0].weights.why_not:
            states = [sample.weights for sample, _ in self._board.snapshot.samples().values() if sample.weights]
            self._board.events.add("weights", adoption.describe_weights(states))
        if self._carryover.adopts_cache:
            self._report_adoption()
        if self._carryover.specs[0].checks_answers:
            self._run_canary(booted.context_tokens)
        if self._budgeting:
            self._budgeting.store_profile()
        lessons, config = self._carryover.lessons, self._settings.memory_fingerprint
        lessons.keep(config, dataclasses.replace(lessons.precautions(config), is_untried=False))
        return booted

    def _report_adoption(self) -> None:
        def states() -> list[KeptState]:
            return [sample.kept for sample, _ in self._board.snapshot.samples().values() if sample.kept]

        self._barrier.until(lambda _: all(state.adoption or state.why_not for state in states()))
        self._board.events.add("prefixes", adoption.describe(states()))

    def _run_canary(self, context_tokens: int) -> None:
        settings, result = self._settings, None
        self._barrier.enter("canary", "checking its answers")
        chunk_tokens = min(sample.knobs.chunk_tokens for sample, _ in self._board.snapshot.samples().values())
        long_tokens = canary.long_tokens(chunk_tokens, context_tokens)

        def is_over(_: Views) -> bool:
            nonlocal result
            result = self._group.canary(long_tokens)
            return result is not None

        self._barrier.until(is_over)
        self._barrier.until(lambda _: True)  # an engine that has died of it fails the boot
        assert result is not None
        launch = fingerprint(settings, self._carryover.specs, self._board.snapshot.engine.hellos[0], self._loaded)
        references = References(settings.state_folder, self._board.events)
        key = launch and f"{launch}-{long_tokens}"
        verdict = canary.judge(result, None if self._carryover.is_cold else references.get(key), references.path)
        self._board.events.add("canary", verdict.reason)
        if verdict.reference:
            references.keep(key, verdict.reference)

    def _may_reject_its_sizes(self, error: TidegateError) -> bool:
        """Tell whether nothing else explains the failure, so that the engine may not take a smaller chunk or batch."""
        if not isinstance(error, EngineFailure) or isinstance(error, Lost):
            return False
        return not (error.out_of_memory or error.misfit or self._carryover.adopts_weights)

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

    def _budget(self, first_knobs: Callable[[Booted], Knobs]) -> Booted:
        self._cap_loads(until=Loaded)
        loaded = self._loaded = self._barrier.gather(Loaded)
        self._budgeting = Budgeting(
            self._settings, self._carryover, self._board, self._barrier, self._capabilities, as_if_cold(loaded)
        )
        booted = self._budgeting.run(self._caps({rank: asked.reading for rank, asked in loaded.items()}))
        self._capabilities, knobs, budget = booted.capabilities, first_knobs(booted), booted.budget
        # A pinned floor that the budget has no memory for would put the allocator's cap under what a step needs.
        floor_bytes = min(knobs.floor_bytes, booted.report.request.floor_bytes) if booted.report else knobs.floor_bytes
        readings = readings_for_claims(booted.offers, booted.confirmations)
        rank_claims, probed = self._claims(readings, floor_bytes), probed_by_all(booted.offers)
        kv_tokens = budget.kv_tokens if budget else 0
        self._barrier.answer(
            Go(knobs, booted.context_tokens, rank_claims, probed, booted.capabilities.levers, kv_tokens)
        )
        return booted

    def _leave_to_engine(self, first_knobs: Callable[[Booted], Knobs]) -> Booted:
        self._cap_loads(until=Confirmation)
        confirmations = self._barrier.gather(Confirmation)
        readings = {rank: confirmed.reading for rank, confirmed in confirmations.items()}
        kv_tokens = min(confirmed.kv_tokens for confirmed in confirmations.values())
        context_tokens = min(confirmed.context_tokens for confirmed in confirmations.values())
        granting.require_context(self._settings, self._capabilities, kv_tokens, context_tokens)
        message = f"the engine has made a KV cache of {kv_tokens:,} tokens, for contexts of up to {context_tokens:,}"
        self._board.events.add("budget", message)
        if (settled := granting.after_warm_up(self._capabilities, readings)) != self._capabilities:
            kept = show_bytes(settled.floor_bytes)
            self._board.events.add("warning", f"it has left less than memory.floor, so the floor in force is {kept}")
        hellos, logits_bytes = self._board.snapshot.engine.hellos, settled.logits_bytes
        booted = Booted(hellos, {}, confirmations, None, logits_bytes, context_tokens, None, "", capabilities=settled)
        knobs = first_knobs(booted)
        rank_claims = self._claims(readings, min(knobs.floor_bytes, settled.floor_bytes))
        self._barrier.answer(Go(knobs, context_tokens, rank_claims, None, settled.levers))
        return booted

    def _check_adapters(self) -> None:
        engine = self._settings.engine.name
        self._barrier.enter("imports", f"starting {engine} and loading the adapters")
        self._board.post(engine=Engine(hellos := self._barrier.gather(Hello)))
        agreed = self._capabilities = granting.decide(self._settings, hellos, self._carryover.misfits)
        hellos = {rank: adapter_check.without(hello, agreed.idle_adapters) for rank, hello in hellos.items()}
        adapter_check.require_alike(hellos, engine)
        self._board.post(engine=Engine(hellos, capabilities=agreed))
        names, version = adapter_check.adapter_names(hellos[0]), hellos[0].engine_version
        self._board.events.add("adapters", f"every rank of {engine} {version} applied {', '.join(names)}")
        for note in self._board.snapshot.engine.notes:
            self._board.events.add("mode", note)
        for warning in granting.warnings(self._settings, agreed):
            self._board.events.add("warning", warning)
        self._carryover.await_turn(self._barrier.pause)
        self._barrier.answer(agreed)

    def _cap_loads(self, until: type[Question]) -> None:
        while loading := self._barrier.gather(Loading, unless=until):  # once more for a draft model
            caps = self._caps({rank: asked.reading for rank, asked in loading.items()})
            self._barrier.answer(Caps(self._floor_bytes if self._caps_ranks else 0, caps))

    @property
    def _caps_ranks(self) -> bool:
        return Lever.CAP in self._capabilities.levers

    def _caps(self, readings: Mapping[int, Reading]) -> tuple[int | None, ...]:
        return tuple(claim.cap_bytes for claim in self._claims(readings, self._floor_bytes))

    def _claims(self, readings: Mapping[int, Reading], floor_bytes: int) -> tuple[Claim, ...]:
        capped = claims(readings, floor_bytes, self._board.snapshot.neighbours.lendable_bytes)
        return capped if self._caps_ranks else tuple(dataclasses.replace(claim, cap_bytes=None) for claim in capped)
