"""Calls to the workers of one generation, each with a deadline."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from tidegate.adapters.domain.steps import Measurement
from tidegate.adapters.memory.profile import highest
from tidegate.adapters.protocol.messages import Knobs, Message, TakeOver
from tidegate.controller.cluster import causes
from tidegate.controller.cluster.calls import gather, gist, is_cut_off
from tidegate.controller.errors import EngineFailure, Lost, WrongAnswers
from tidegate.controller.state.post_mortem import NodeLog
from tidegate.workers.engines.canary import CanaryResult
from tidegate.workers.gateway.directions import EngineKeys
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.spec import (
    Address,
    EngineHandle,
    LaunchError,
    LaunchSpec,
    Layout,
    NodeRecord,
    Ports,
    Stage,
    StandbyView,
    Succession,
    WorkerView,
)

START_TIMEOUT_S = 300
CALL_TIMEOUT_S = 45
QUICK_S = 1  # for a call that is simply made again
SILENT_S = 5  # a busy host may be late for less
RECORD_TIMEOUT_S = 2  # a restart waits for this
SETTLE_S = 0.5  # for the other ranks to report a failure too


@dataclass(frozen=True)
class Silence:
    """A worker that is not known to be dead, and gives no view."""

    since: float
    reason: str = "does not answer"


@dataclass(frozen=True)
class Poll:
    views: dict[int, WorkerView]  # both by worker
    silent: dict[int, Silence]


class Group:
    def __init__(
        self,
        workers: Mapping[int, Any],
        addresses: Sequence[str],
        layout: Layout,
        generation: int,
        reconnect: Callable[[Collection[int]], None],
    ) -> None:
        """While a worker is silent, `reconnect` gets those that are cut off. It replaces their actors, or raises."""
        self._workers = workers
        self._reconnect = reconnect
        self.addresses = addresses
        self.layout = layout
        self.generation = generation
        self._polls: dict[int, Any] = {}  # those that are still open
        self._silent: dict[int, Silence] = {}
        self._nudge: dict[int, Any] = {}
        self.standby_stage: Stage | None = None  # at the last check, if every worker had a sound part of one

    def free_port(self) -> int:
        return int(self._get({0: self._call(0, "free_port")})[0])

    def clear(self, engines: Sequence[tuple[str, EngineHandle]]) -> tuple[tuple[str, EngineHandle], ...]:
        """End the processes of earlier launches, and wait for their memory. Return those that are on other nodes."""
        by_worker = [[handle for node, handle in engines if node == address] for address in self.addresses]
        for index, gone in enumerate(self._get(self._call_each("clear", by_worker), START_TIMEOUT_S)):
            if not gone:
                raise EngineFailure(f"the old processes of {self.describe(index)} are killed, and have not ended")
        return tuple((node, handle) for node, handle in engines if node not in self.addresses)

    def end_engine(self) -> None:
        """The standby, and the kept weights and cache, stay."""
        self._get(self._call_all("end_engine"), START_TIMEOUT_S)

    def close(self) -> None:
        """End the engine, and all that is kept for its next generation."""
        self._get(self._call_all("close"), START_TIMEOUT_S)

    def inspect(self, specs: Sequence[LaunchSpec], check_stop: Callable[[], None] = lambda: None) -> list[NodeFacts]:
        """Inspect every node. A container's setup may take as long as a boot, so `check_stop` is called meanwhile."""
        calls = self._call_each("inspect", specs)
        timeout_s = START_TIMEOUT_S + (specs[0].boot_timeout_s if specs[0].setup else 0)
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            outcomes = gather(calls, QUICK_S)
            if len(outcomes) == len(calls) or any(isinstance(outcome, RayError) for outcome in outcomes.values()):
                break
            check_stop()
        return self._results(calls, outcomes, timeout_s)

    def unreachable(self, first_port: int) -> list[dict[str, str]]:
        """Return, for each worker, the nodes that it cannot connect to, and why."""
        wanted = [Address(host, 0 if index else first_port) for index, host in enumerate(self.addresses)]
        return self._get(self._call_all("unreachable", self._get(self._call_each("listen", wanted))))

    def start(self, specs: Sequence[LaunchSpec]) -> list[tuple[str, EngineHandle]]:
        """Start the engine, and return what now runs, with its node."""
        started = self._get(self._call_each("start", specs), START_TIMEOUT_S)
        return [(node, handle) for node, handles in zip(self.addresses, started, strict=True) for handle in handles]

    def engine_key(self) -> str | None:
        key: str | None = self._get({0: self._call(0, "engine_key")})[0]
        return key

    def client_keys(self, first_spec: LaunchSpec) -> EngineKeys:
        keys: EngineKeys = self._get({0: self._call(0, "client_keys", first_spec)}, START_TIMEOUT_S)[0]
        return keys

    def start_standby(self, shares_weights: bool) -> None:
        ports = Ports(self.free_port(), self.free_port())
        self._get(self._call_all("start_standby", self.generation, ports, shares_weights), START_TIMEOUT_S)

    def replace_standby(self, specs: Sequence[LaunchSpec]) -> str:
        """Start those in its place. Return why they cannot become a full standby, or nothing."""
        calls = {index: self._call(index, "replace_standby", self.generation, spec) for index, spec in enumerate(specs)}
        return self._first_reason(calls, START_TIMEOUT_S)

    def boot_standby(self, scratch_tokens: int, loan_bytes: int) -> None:
        self._get(self._call_all("boot_standby", self.generation, scratch_tokens, loan_bytes), START_TIMEOUT_S)

    def standby_views(self) -> list[StandbyView]:
        """Look at the standby of a generation that may have ended."""
        return self._get(self._call_all("standby_view", self.generation))

    def standby_canary(self) -> tuple[CanaryResult, CanaryResult] | None:
        """Return the standby's answers and this generation's, if that has run the canary."""
        call = {0: self._call(0, "standby_canary", self.generation)}
        return cast(tuple[CanaryResult, CanaryResult] | None, self._get(call, START_TIMEOUT_S)[0])

    def change_in_standbys_files(self) -> str:
        return self._first_reason(self._call_all("change_in_standbys_files", self.generation), START_TIMEOUT_S)

    def change_in_files(self, setup_s: float) -> str:
        """`setup_s` is how long a container's setup may take."""
        return self._first_reason(self._call_all("change_in_files", self.generation), START_TIMEOUT_S + setup_s)

    def park_standby(self) -> None:
        self._get(self._call_leaders("park_standby"), START_TIMEOUT_S)

    def take_over(self, message: TakeOver) -> list[Succession]:
        """Make the full standby this generation, in place of the last one. Return each worker's word."""
        return self._get(self._call_all("take_over", self.generation, message), START_TIMEOUT_S)

    def end_standby(self) -> None:
        self._get(self._call_all("end_standby"), START_TIMEOUT_S)

    def standby_for(self, specs: Sequence[LaunchSpec]) -> Ports | str:
        """Return the standby's ports if it can be that launch on all workers, or else why not, if there is one."""
        answers = self._get(self._call_each("standby_for", specs))
        objections = [answer for answer in answers if answer and isinstance(answer, str)]
        if objections or len(set(answers)) > 1:
            return objections[0] if objections else "a worker has no part of it"
        return cast(Ports | str, answers[0])

    def check(
        self, record: Callable[[list[WorkerView]], None], wait_s: float, knobs_version: int | None = None
    ) -> Poll:
        """Observe all workers, and raise if one is dead or its engine has failed. For one thread only.

        The wait ends early once the ranks have all asked a question, or else have applied `knobs_version`.
        """
        poll = self._poll(wait_s, knobs_version)
        record(list(poll.views.values()))
        self.standby_stage = _standby_stage(poll)
        if not any(view.troubles for view in poll.views.values()):
            return poll
        if self.standby_stage is Stage.PARKED:  # no client is to wait for a better account
            raise self._failure(poll.views)
        time.sleep(SETTLE_S)
        views = poll.views
        deadline = time.monotonic() + SILENT_S
        poll = self._poll(0)
        while poll.silent and time.monotonic() < deadline:  # it may know the first cause, or be it
            time.sleep(SETTLE_S)
            views |= poll.views
            poll = self._poll(0)
        views = views | poll.views
        record(list(views.values()))
        failure = self._failure(views)
        if poll.silent and not failure.out_of_memory:
            raise Lost(f"{self.describe_silent(poll, 0)[min(poll.silent)]}, and {failure}")
        raise failure

    def answer(self, message: Message) -> None:
        self._get(self._call_all("answer", self.generation, message))

    def canary(self, long_tokens: int) -> CanaryResult | None:
        """Return None while it runs."""
        result: CanaryResult | None = self._get({0: self._call(0, "canary", self.generation, long_tokens, QUICK_S)})[0]
        return result

    def send(self, knobs: Knobs, timeout_s: float) -> None:
        """Return once the schedulers have the knobs."""
        self._get(self._call_leaders("deliver", knobs, timeout_s), timeout_s + CALL_TIMEOUT_S)

    def deliver(self, knobs: Knobs, timeout_s: float) -> list[WorkerView]:
        """Send the knobs, and return once every rank has applied them or the time is over."""
        self.send(knobs, timeout_s)
        calls = self._call_all("observe", self.generation, timeout_s, knobs.version)
        return self._get(calls, timeout_s + CALL_TIMEOUT_S)

    def nudge(self, knobs: Knobs, timeout_s: float) -> None:
        """Have the ranks show that they are alive. Does not wait."""
        self._nudge = self._call_leaders("nudge", knobs, timeout_s)

    def nudge_failed_in_worker(self) -> bool:
        """Tell whether the last nudge failed in a worker. Then the ranks never got it, and are not to blame."""
        outcomes = gather(self._nudge, 0).values()
        return any(isinstance(outcome, RayError) and not _is_launch_error(outcome) for outcome in outcomes)

    def steps(self) -> tuple[Measurement, ...] | None:
        """Return the most that any rank has logged for each shape, or None unless all workers answer at once."""
        logs = [log for log in gather(self._call_all("steps", self.generation), QUICK_S).values() if type(log) is tuple]
        return highest(*logs) if len(logs) == len(self.addresses) else None

    def renew_hold(self) -> None:
        """Renew the lease of the hold on prefills, without waiting."""
        self._call(0, "renew_hold", self.generation)

    def logs(self, lines: int, rank: int | None, after: Sequence[str]) -> list[NodeLog]:
        """Read the logs of all workers, or of the one that runs `rank`."""
        indices = self._indices if rank is None else [self.layout.node_rank_of(rank)]
        pages = self._ask(indices, SILENT_S, "read_log", lines, rank, tuple(after))
        return [
            NodeLog(self.addresses[index], tuple(self.layout.ranks_of(index)), pages.get(index)) for index in indices
        ]

    def records(self) -> dict[int, tuple[str, NodeRecord]]:
        """Return, by worker, the address and the record of each that answers soon."""
        records = self._ask(self._indices, RECORD_TIMEOUT_S, "record")
        return {index: (self.addresses[index], record) for index, record in records.items()}

    def last_output(self, index: int) -> tuple[str, str]:
        """Return the engine's own error, if its output ends with one, and that end."""
        error, lines = causes.last_error(self._get({index: self._call(index, "logs", causes.SHOWN_LINES)})[0])
        return error, "\n".join(["The engine's last output:", *(f"  {line}" for line in lines)])

    def describe(self, index: int) -> str:
        ranks = self.layout.ranks_of(index)
        who = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"
        return f"{who} on {self.addresses[index]}"

    def describe_silent(self, poll: Poll, for_s: float) -> dict[int, str]:
        """Describe each worker that has been silent for so long."""
        return {
            index: f"the worker of {self.describe(index)} {silence.reason}"
            for index, silence in poll.silent.items()
            if time.monotonic() - silence.since >= for_s
        }

    def _poll(self, wait_s: float, knobs_version: int | None = None) -> Poll:
        """Ask every worker for its view. One gets no new call while its last one is open."""
        started = time.monotonic()
        views = {}
        cut_off = {index for index in self._indices if index not in self._workers}
        for index in self._indices:
            if index not in self._polls and index not in cut_off:
                self._polls[index] = self._call(index, "observe", self.generation, wait_s, knobs_version)
            self._silent.setdefault(index, Silence(started))
        for index, outcome in gather(self._polls, wait_s + QUICK_S).items():
            del self._polls[index]
            if _is_launch_error(outcome):
                raise self._error(index, outcome)
            if is_cut_off(outcome):
                cut_off.add(index)
            elif isinstance(outcome, RayError):
                self._silent[index] = Silence(self._silent[index].since, f"fails with {gist(outcome)}")
            else:
                views[index] = outcome
                del self._silent[index]
        for index in cut_off:
            self._silent[index] = Silence(self._silent[index].since, "is out of Ray's reach")
        if self._silent:
            self._reconnect(cut_off)
        if not views:
            time.sleep(max(0, started + QUICK_S - time.monotonic()))
        return Poll(views, dict(self._silent))

    def _failure(self, views: dict[int, WorkerView]) -> EngineFailure:
        index, failure = causes.first_failure(views)
        view = views[index]
        detail = failure.detail.rstrip()
        out_of_memory = causes.ran_out(views[index], failure)
        who = self.describe(index) if failure.rank is None else f"rank {failure.rank} on {self.addresses[index]}"
        cause = ", ".join(filter(None, (failure.cause, causes.lack_of_memory(view, failure))))
        if not detail:  # then its output is all there is, as after an abort in C++
            error, detail = self.last_output(index)
            if error:
                cause += f"; last error: {error}"
            out_of_memory |= causes.output_says_out_of_memory(detail.splitlines())
        return (WrongAnswers if failure.wrong_answers else EngineFailure)(
            f"{who}: {cause}\n{detail}\nThe whole log is in {view.log_path} on that node.",
            out_of_memory,
            failure.misfit,
            failure.precedes_keeping,
        )

    def _error(self, index: int, error: RayError) -> EngineFailure:
        who = self.describe(index)
        if _is_launch_error(error):
            return EngineFailure(f"{who}: {gist(error).partition(': ')[2]}")
        if isinstance(error, RayTaskError) and not is_cut_off(error):
            return EngineFailure(f"the worker of {who} failed with {gist(error)}\n{error}")
        by_rays_monitor = isinstance(error, OutOfMemoryError) or "running low on memory" in str(error)
        return Lost(f"the worker of {who} is lost\n{error}", out_of_memory=by_rays_monitor)

    @property
    def _indices(self) -> range:
        return range(len(self.addresses))

    def _call(self, index: int, method: str, *arguments: object) -> Any:
        if (actor := self._workers.get(index)) is None:
            raise Lost(f"the worker of {self.describe(index)} has no actor")
        return actor.call.remote(method, *arguments)

    def _ask(self, indices: Iterable[int], timeout_s: float, method: str, *arguments: object) -> dict[int, Any]:
        """Return the answers that come in time, by worker. A worker that is lost is only left out."""
        actors = dict(self._workers)
        calls = {index: actors[index].call.remote(method, *arguments) for index in indices if index in actors}
        return {index: answer for index, answer in gather(calls, timeout_s).items() if not isinstance(answer, RayError)}

    def _call_leaders(self, method: str, *arguments: object) -> dict[int, Any]:
        leaders = dict.fromkeys(self.layout.leading_nodes)
        return {index: self._call(index, method, self.generation, *arguments) for index in leaders}

    def _call_all(self, method: str, *arguments: object) -> dict[int, Any]:
        return {index: self._call(index, method, *arguments) for index in self._indices}

    def _call_each(self, method: str, by_worker: Sequence[object]) -> dict[int, Any]:
        return {index: self._call(index, method, argument) for index, argument in enumerate(by_worker)}

    def _get(self, calls: dict[int, Any], timeout_s: float = CALL_TIMEOUT_S) -> list[Any]:
        return self._results(calls, gather(calls, timeout_s), timeout_s)

    def _first_reason(self, calls: dict[int, Any], timeout_s: float) -> str:
        """Return the first answer that is not empty, or nothing."""
        return next(filter(None, self._get(calls, timeout_s)), "")

    def _results(self, calls: dict[int, Any], outcomes: dict[int, Any], timeout_s: float) -> list[Any]:
        for index, outcome in outcomes.items():
            if isinstance(outcome, RayError):
                raise self._error(index, outcome)
        if silent := [index for index in calls if index not in outcomes]:
            raise Lost(f"the worker of {self.describe(silent[0])} did not answer in {timeout_s:.0f} s")
        return list(outcomes.values())


def _standby_stage(poll: Poll) -> Stage | None:
    stages = [view.standby.stage for view in poll.views.values() if view.standby and not view.standby.failure]
    if poll.silent or len(stages) < len(poll.views):
        return None
    return min(stages, default=None)


def _is_launch_error(outcome: object) -> bool:
    return isinstance(outcome, RayTaskError) and isinstance(outcome.cause, LaunchError)
