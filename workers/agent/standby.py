"""One node's share of the next generation, started while this one serves.

Its ranks wait at their first question. A full standby goes on from there: it boots on the answers that the serving
generation has got, runs the canary on a scratch cache, gives that back, and sleeps until it takes over.
"""

import dataclasses
import threading
import time
from pathlib import Path

from tidegate.adapters.protocol.messages import Failure, Go, Parked, Proceed, Question, TakeOver
from tidegate.workers.engines import ENGINES, canary
from tidegate.workers.engines.canary import CanaryResult
from tidegate.workers.launch import READY_POLL_S, Launch
from tidegate.workers.runtimes.boot_record import Replay
from tidegate.workers.spec import LaunchError, LaunchSpec, Ports, Stage, StandbyView

LOOK_S = 1  # whether it has been ended; a question wakes the wait at once


class Standby:
    _replay: Replay

    def __init__(self, wanted: LaunchSpec, has_new_config: bool = False) -> None:
        if wanted.origin and wanted.origin.doubts:  # so it could never be shown to be up to date
            raise LaunchError(wanted.origin.doubts[0])
        spec = dataclasses.replace(
            wanted,
            log_path=str(Path(wanted.log_path).with_name(f"standby-{wanted.node_rank}.log")),
            keep=dataclasses.replace(wanted.keep, adopts=True),  # if the agent then holds a cache
        )
        self._has_new_config = has_new_config
        self._stage = Stage.IMPORTING
        self._begun_at = time.monotonic()  # its imports, and later the rest of its boot
        self.launch = Launch(spec)

    @property
    def has_booted(self) -> bool:
        """Tell whether it has gone beyond its imports."""
        return self._stage is not Stage.IMPORTING

    def view(self) -> StandbyView:
        return dataclasses.replace(self._progress(), has_new_config=self._has_new_config)

    def why_not_full(self, serving: LaunchSpec) -> str:
        """Say why its ranks cannot boot on that generation's answers, or nothing."""
        spec = self.launch.spec
        if _rank_settings(spec) != _rank_settings(successor(serving, spec.ports, spec.weights.adopts)):
            return "more changes than the flags of the engine's HTTP server"
        return ""

    def boot(self, serving: Launch, scratch_tokens: int, loan_bytes: int) -> None:
        """Begin to make it a full standby."""
        if self.has_booted:
            return
        if reason := self.why_not_full(serving.spec):
            raise LaunchError(reason)
        self._replay = Replay(serving.record, scratch_tokens, loan_bytes)
        self.launch.inherit(serving)
        self._begun_at, self._stage = time.monotonic(), Stage.BOOTING
        threading.Thread(target=self._boot, name="standby", daemon=True).start()

    def canary(self, key: str | None) -> tuple[CanaryResult, CanaryResult] | None:
        """Return its answers and the serving generation's, or None if that has not run the canary."""
        if (expected := self.launch.canary_result) is None:
            return None
        spec = self.launch.spec
        return canary.ask(spec.listen, key, self.launch.canary_tokens, spec.boot_timeout_s), expected

    def park(self) -> None:
        """Have the scheduler on this node give the scratch cache up. All ranks then ask to take over."""
        self.launch.deliver(self._replay.parking_knobs)

    def wake(self, message: TakeOver) -> None:
        """Let the ranks map the kept cache, which they do not touch until `release`."""
        view = self.view()
        if view.failure or view.stage is not Stage.PARKED:
            raise LaunchError(f"the standby cannot take over: {view.failure or 'it has not booted'}")
        self.launch.rank_server.answer(message)

    def release(self) -> None:
        """Call this once the last generation's ranks on this node are gone."""
        self._questions()
        self.launch.rank_server.answer(Proceed())

    def objection(self, wanted: LaunchSpec) -> str:
        """Say why its boot may differ from a launch that starts now. Return nothing if it can stand in for that."""
        if failure := self.view().failure:
            return failure
        if wanted.is_cold or wanted.follows_wrong_answers or wanted.weights != self.launch.spec.weights:
            return "this launch is to keep less than it was started for"
        if change := self.launch.spec.change_in_files(wanted.origin, self.launch.started_ns):
            return change
        if _settings(wanted) != _settings(self.launch.spec):
            return "this launch has other settings"
        if self._stage is Stage.PARKED:
            return "this launch is to measure its memory anew"
        return "it is in the midst of its boot" if self.has_booted else ""

    def _progress(self) -> StandbyView:
        launch = self.launch
        launch.check()
        ranks = launch.rank_server.view(serving=False)
        if ranks.troubles:
            failure = launch.without_secrets(ranks.troubles[0]).failure
            ran_out = any(trouble.failure.out_of_memory for trouble in ranks.troubles)
            cause = f"{failure.cause}; its log is {launch.spec.log_path}"
            return StandbyView(self._stage, cause, out_of_memory=ran_out)
        if self._stage is Stage.IMPORTING and len(ranks.questions) == len(launch.spec.ranks):
            return StandbyView(Stage.IMPORTED)
        if self._stage is Stage.PARKED:
            return StandbyView(Stage.PARKED, footprint=launch.footprint)
        if time.monotonic() - self._begun_at > launch.spec.boot_timeout_s:
            return StandbyView(self._stage, f"boot_timeout_s has run out; its log is {launch.spec.log_path}")
        return StandbyView(self._stage)

    def _boot(self) -> None:
        launch = self.launch
        try:
            while not isinstance(answer := self._replay.answer(list(self._questions().values())), Go):
                launch.rank_server.answer(answer)
            launch.rank_server.answer(answer)
            while launch.spec.node_rank == 0 and not launch.is_serving():
                self._require_sound()
                time.sleep(READY_POLL_S)
            self._stage = Stage.BOOTED
            questions = self._questions().items()
            launch.measure_parked({rank: asked.holding for rank, asked in questions if isinstance(asked, Parked)})
            self._stage = Stage.PARKED
        except LaunchError as error:
            launch.rank_server.report(Failure(None, str(error)))

    def _questions(self) -> dict[int, Question]:
        """Wait until every rank here has asked."""
        ranks = self.launch.rank_server
        deadline = time.monotonic() + self.launch.spec.boot_timeout_s
        while time.monotonic() < deadline:
            ranks.await_questions(LOOK_S)
            self._require_sound()
            if len(questions := ranks.view(serving=False).questions) == len(self.launch.spec.ranks):
                return questions
        raise LaunchError("boot_timeout_s has run out")

    def _require_sound(self) -> None:
        if self.launch.has_ended:
            raise LaunchError("it has been ended")
        if failure := self.view().failure:
            raise LaunchError(failure)


def successor(serving: LaunchSpec, ports: Ports, shares_weights: bool) -> LaunchSpec:
    """Return the launch that would follow an ordinary failure of the one that serves."""
    return dataclasses.replace(
        serving.with_ports(ports),
        generation=serving.generation + 1,
        follows_wrong_answers=False,
        is_cold=False,
        weights=dataclasses.replace(serving.weights, adopts=shares_weights),
    )


def _settings(spec: LaunchSpec) -> LaunchSpec:
    """Return all of the spec but what each launch has of its own, and what only the agent goes by."""
    return dataclasses.replace(
        spec.with_ports(Ports(0, 0)),
        generation=0,
        log_path="",
        origin=None,
        compiler_env={},
        keep=dataclasses.replace(spec.keep, adopts=False),
        ray_kills_at_bytes=None,
    )


def _rank_settings(spec: LaunchSpec) -> LaunchSpec:
    """Return those of the settings, and of the files, that bear on what the ranks hold and compute."""
    return dataclasses.replace(
        _settings(spec),
        engine_args=tuple(ENGINES[spec.engine].rank_args(spec.engine_args)),
        origin=spec.origin and dataclasses.replace(spec.origin, named_files=""),
        served_name="",
        needs_key=False,
        boot_timeout_s=0,
        stall_timeout_s=0,
        drain_s=0,
    )
