"""One node's share of an engine. It lives in the node's agent, where each call has a thread of its own."""

import dataclasses
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from tidegate.adapters.domain.steps import Measurement
from tidegate.adapters.protocol.keeping import CacheLabel, cache_shelf
from tidegate.adapters.protocol.messages import Go, Knobs, Message, TakeOver
from tidegate.adapters.protocol.wire import restore
from tidegate.workers import inspection
from tidegate.workers.agent.gateway import Gateway
from tidegate.workers.agent.held_weights import HeldWeights
from tidegate.workers.agent.holder import Holder
from tidegate.workers.agent.records import record_node
from tidegate.workers.agent.standby import Standby, successor
from tidegate.workers.engines import ENGINES
from tidegate.workers.engines.canary import CanaryResult
from tidegate.workers.gateway.directions import Directions, EngineKeys, GatewayView
from tidegate.workers.launch import Launch, engine_env
from tidegate.workers.node import home, memory, network
from tidegate.workers.runtimes import clients, worker_log
from tidegate.workers.runtimes.process import clear_engine
from tidegate.workers.spec import (
    Address,
    EngineHandle,
    LaunchError,
    LaunchSpec,
    LogPage,
    NodeRecord,
    Ports,
    StandbyView,
    Succession,
    WorkerView,
)


class Worker:
    """A call that names another generation than the running one is refused."""

    def __init__(self) -> None:
        self.gateway = Gateway()  # only that of the first replica's first worker is ever started
        self._launch: Launch | None = None
        self._last: Launch | None = None  # the one before a takeover, whose other processes may still be ending
        self._standby: Standby | None = None
        self._holder = Holder()
        self._weights = HeldWeights(self._holder)
        self._log = worker_log.WorkerLog()
        self._facts: inspection.NodeFacts | None = None  # of the last preflight
        self._changing = threading.Lock()
        self._listener: socket.socket | None = None

    def free_port(self) -> int:
        return network.free_port()

    def inspect(self, spec: LaunchSpec) -> inspection.NodeFacts:
        """Run this node's part of the preflight, which also works while an engine runs."""
        spec = self._localized(spec)
        launch = self._launch
        if self.gateway.engine_keys is None:  # the gateway starts before the first launch
            self.gateway.engine_keys = _engine_keys(spec, engine_env(spec), {})
        addresses = (self.gateway.listen, launch.spec.listen if launch and not launch.has_ended else None)
        facts = inspection.inspect_node(spec, engine_env(spec), [address.port for address in addresses if address])
        self._facts = facts
        labels = tuple(restore(CacheLabel, self._holder.label(cache_shelf(rank))) for rank in spec.ranks)
        facts = dataclasses.replace(facts, cache_labels=labels)
        holds_cache = any(self._holder.size_bytes(cache_shelf(rank)) for rank in spec.ranks)
        # That memory is this deployment's own, and passed these checks when it was taken.
        if holds_cache or self._weights.takes_memory or self._standby:
            facts = dataclasses.replace(facts, available_bytes=facts.total_bytes)
        reason = self._weights.reason_to_reload(facts.fill_in(spec))
        return dataclasses.replace(facts, has_weights=self._weights.is_complete, reason_to_reload=reason)

    def direct_gateway(self, directions: Directions) -> GatewayView:
        """Direct the gateway, and start it if there is none. Only the first worker gets this call."""
        return self.gateway.direct(directions)

    def listen(self, address: Address) -> Address:
        """Take connections from the other nodes until the engine starts. Port 0 is any."""
        self._stop_listening()
        try:
            self._listener = network.listen_on(address)
        except OSError as error:
            raise LaunchError(f"cannot listen on {address}: {error.strerror}") from error
        return Address(address.host, self._listener.getsockname()[1])

    def unreachable(self, addresses: Sequence[Address]) -> dict[str, str]:
        return inspection.unreachable(addresses)

    def start(self, spec: LaunchSpec) -> list[EngineHandle]:
        """Start the engine in place of any earlier one.

        The standby becomes the engine if the spec has its ports, and ends otherwise.
        """
        spec = self._localized(spec)
        with self._changing:
            self._stop_listening()
            if self._launch is not None:
                self._launch.end()
            standby = self._standby if self._standby and self._standby.launch.spec.ports == spec.ports else None
            if standby is None:
                self._end_standby()
            self._holder.stop_listening()
            frees_cache = not spec.keep.adopts and self._clear_caches(spec)
            frees_weights = self._weights.before_launch(spec)
            if (frees_cache or frees_weights) and spec.device != "cpu":
                memory.await_memory()
            add_to_log = self._log.begin(spec.generation, Path(spec.log_path))
            if standby is None:
                self._launch = Launch(spec)
            else:
                self._launch, self._standby = standby.launch, None
                self._launch.take_over(spec)
            self._launch.process.copy_output_to(add_to_log)
            if not (spec.keep.why_not and spec.weights.why_not):  # no rank comes before its `Hello` is answered
                self._holder.listen(self._launch.holder_path)
            self.gateway.engine_keys = _engine_keys(spec, self._launch.env, self._launch.image_env)
            return [self._launch.process.handle]

    def start_standby(self, generation: int, ports: Ports, shares_weights: bool) -> None:
        with self._changing:
            launch = self._current(generation)
            if self._standby is None and not launch.has_ended:
                self._standby = Standby(successor(launch.spec, ports, shares_weights))

    def replace_standby(self, generation: int, spec: LaunchSpec) -> str:
        """Start the processes of another config in place of the standby. Say why they cannot become a full one."""
        spec = self._localized(spec)
        self.end_standby()
        with self._changing:
            self._stop_listening()
            serving = self._current(generation)
            self._standby = Standby(spec, has_new_config=True)
            return self._standby.why_not_full(serving.spec)

    def boot_standby(self, generation: int, scratch_tokens: int, loan_bytes: int) -> None:
        with self._changing:
            standby = self._standing_by(generation)
            self._holder.listen_too(standby.launch.holder_path)
            standby.boot(self._current(generation), scratch_tokens, loan_bytes)

    def standby_view(self, generation: int) -> StandbyView:
        return self._standing_by(generation).view()

    def standby_canary(self, generation: int) -> tuple[CanaryResult, CanaryResult] | None:
        """Only for the first worker."""
        standby = self._standing_by(generation)
        launch = standby.launch
        return standby.canary(_engine_keys(launch.spec, launch.env, launch.image_env).gateway_key)

    def change_in_standbys_files(self, generation: int) -> str:
        return self._change_in_files(self._standing_by(generation).launch)

    def change_in_files(self, generation: int) -> str:
        return self._change_in_files(self._current(generation))

    def park_standby(self, generation: int) -> None:
        self._standing_by(generation).park()

    def end_standby(self) -> None:
        """Return once its memory is back, so that the serving ranks do not take that for a neighbour's."""
        with self._changing:
            self._dismiss_standby()
        memory.await_memory()

    def take_over(self, generation: int, message: TakeOver) -> Succession:
        """End the engine, and make the full standby that generation. It maps the kept cache meanwhile."""
        with self._changing:
            last, standby = self._current(generation - 1), self._standing_by(generation - 1)
            launch = standby.launch
            spec = dataclasses.replace(launch.spec, log_path=last.spec.log_path)
            self._holder.stop_listening(last.holder_path)
            standby.wake(message)
            started = time.monotonic()
            if not last.end_ranks():
                raise LaunchError("the old ranks are killed, and have not ended")
            ending_s = time.monotonic() - started
            self._last, self._launch, self._standby = last, launch, None
            launch.take_over(spec)
            launch.process.copy_output_to(self._log.begin(generation, Path(spec.log_path)))
            self._log.expect_requests()
            self.gateway.engine_keys = _engine_keys(spec, launch.env, launch.image_env)
        standby.release()  # without the lock, so that ranks that hang here can be ended
        pids = launch.rank_server.shown_pids()
        return Succession(launch.process.handle, spec.listen, self.engine_key(), pids, ending_s)

    def standby_for(self, spec: LaunchSpec) -> Ports | str:
        """Return the standby's ports if it can be that launch, or else why not, which is nothing if there is none."""
        if (standby := self._standby) is None:
            return ""
        return standby.objection(self._localized(spec)) or standby.launch.spec.ports

    def observe(self, generation: int, wait_s: float = 0, knobs_version: int | None = None) -> WorkerView:
        """Wait until every rank here has a question, or has applied `knobs_version`, or something is wrong."""
        launch = self._current(generation)
        if knobs_version is None:
            launch.rank_server.await_questions(wait_s)
        else:
            launch.rank_server.await_knobs(knobs_version, wait_s)
        standby = self._standby
        return dataclasses.replace(launch.view(), standby=standby.view() if standby else None)

    def answer(self, generation: int, message: Message) -> None:
        launch = self._current(generation)
        if isinstance(message, Go):  # the engine opens its endpoint only after this
            self._log.expect_requests()
        launch.answer(message)

    def canary(self, generation: int, long_tokens: int, wait_s: float) -> CanaryResult | None:
        """Only for the first worker. Call it again until it gives a result."""
        return self._current(generation).canary(self.engine_key(), long_tokens, wait_s)

    def deliver(self, generation: int, knobs: Knobs, timeout_s: float) -> None:
        """Give the knobs to this worker's scheduler, from which the engine carries them to all its ranks."""
        launch = self._current(generation)
        with launch.lease.delivering(knobs):
            launch.deliver(knobs, timeout_s)

    def nudge(self, generation: int, knobs: Knobs, timeout_s: float) -> None:
        """Deliver knobs that the ranks already have. Behind a frozen endpoint they would only look idle."""
        launch = self._current(generation)
        if launch.spec.node_rank or launch.answers(timeout_s):  # only the first node has one
            launch.deliver(knobs, timeout_s)

    def steps(self, generation: int) -> tuple[Measurement, ...]:
        """Return the most that any rank here has logged for each shape."""
        return self._current(generation).rank_server.steps()

    def renew_hold(self, generation: int) -> None:
        self._current(generation).lease.renew()

    def logs(self, lines: int) -> list[str]:
        """Return the end of the present generation's output, which alone can hold the cause of its failure."""
        launch = self._launch
        return launch.process.output()[-lines:] if launch else []

    def read_log(self, lines: int, rank: int | None, after: Sequence[str]) -> LogPage:
        """Read across generations. With `rank`, leave out the lines that the engine has marked as another rank's."""
        launch = self._launch

        def is_wanted(line: str) -> bool:
            return rank is None or launch is None or launch.engine.rank_of(line, launch.spec.layout) in (None, rank)

        whole, _ = self._log.read()
        return worker_log.select(whole, lines, after, is_wanted)

    def record(self) -> NodeRecord:
        return record_node(self._log, self._facts)

    def engine_key(self) -> str | None:
        """Return the key that the latest launch takes from the gateway."""
        keys = self.gateway.engine_keys
        return keys.gateway_key if keys else None

    def client_keys(self, spec: LaunchSpec) -> EngineKeys:
        """Return the keys that clients of that launch would need. Its image or this node's variables may have some."""
        spec = self._localized(spec)
        image_env = clients.find_client(spec.container).image_env if spec.container else {}
        return dataclasses.replace(_engine_keys(spec, {}, image_env), gateway_key=None)

    def drain(self) -> bool:
        """Have the engine finish the requests that it has, and leave. Call it again until it returns true."""
        return self._launch is None or self._launch.drain()

    def is_in_use(self) -> bool:
        """Return whether it runs a part of a sound engine. A later node's is of no use once the first has ended."""
        if (launch := self._launch) is None or launch.has_ended or launch.view().troubles:
            return False
        spec = launch.spec
        rendezvous = Address(spec.node_addresses[0], spec.rendezvous_port)
        return spec.node_rank == 0 or not inspection.unreachable([rendezvous])

    def close(self) -> None:
        """End the engine, its standby and the gateway, and give the kept weights and cache back."""
        self.end_engine()
        with self._changing:
            self._stop_listening()
            self._end_standby()
            self._holder.stop_listening()
            self._holder.clear()
        self.gateway.end()

    def end_engine(self) -> bool:
        """Return whether every process is gone. The standby, and the kept weights and cache, stay."""
        with self._changing:
            is_last_gone = self._last is None or self._last.end()
            return (self._launch is None or self._launch.end()) and is_last_gone

    def clear(self, engines: Sequence[EngineHandle]) -> bool:
        """End the engine and what a lost agent has left on this node, and wait for their memory."""
        if not all([self.end_engine(), *map(clear_engine, engines)]):
            return False
        memory.await_memory()
        return True

    def _localized(self, spec: LaunchSpec) -> LaunchSpec:
        """Keep the GPUs of the last launch. A Ray that has started anew may name those of another deployment."""
        last = self._launch.spec if self._launch else spec
        if len(last.ranks) == len(spec.ranks) and last.visible_devices:
            spec = dataclasses.replace(spec, visible_devices=last.visible_devices)
        return home.localized(spec)

    def _change_in_files(self, launch: Launch) -> str:
        """Say what has changed since the preflight from which that launch was started, or nothing."""
        return launch.spec.change_in_files(self.inspect(launch.spec).origin, launch.started_ns)

    def _standing_by(self, generation: int) -> Standby:
        """`generation` is the one that it is to follow."""
        if (standby := self._standby) is None or standby.launch.spec.generation != generation + 1:
            raise LaunchError("this worker has no standby")
        return standby

    def _dismiss_standby(self) -> None:
        """End it while the engine serves on. Weights that it has loaded would lie beside that one's own."""
        standby = self._standby
        self._end_standby()
        if standby and standby.has_booted:
            self._weights.before_launch(standby.launch.spec)

    def _end_standby(self) -> None:
        standby, self._standby = self._standby, None
        if standby is not None:
            self._holder.stop_listening(standby.launch.holder_path)
            standby.launch.end()

    def _clear_caches(self, spec: LaunchSpec) -> bool:
        """Let go of the last launch's, which may have had other ranks."""
        last = self._launch.spec if self._launch else spec
        return self._holder.clear(*map(cache_shelf, last.ranks))

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def _current(self, generation: int) -> Launch:
        if (launch := self._launch) is None or launch.spec.generation != generation:
            raise LaunchError(f"this worker does not run generation {generation}")
        return launch


def _engine_keys(spec: LaunchSpec, launch_env: Mapping[str, str], image_env: Mapping[str, str]) -> EngineKeys:
    """A key that Tidegate has made up for the launch is for the gateway alone, and no client may use it."""
    engine = ENGINES[spec.engine]
    operators_env = {**image_env, **engine_env(spec)}
    return EngineKeys(
        api_keys=engine.api_keys(spec.engine_args, operators_env),
        admin_keys=engine.admin_keys(operators_env),
        gateway_key=next(iter(engine.api_keys(spec.engine_args, {**image_env, **launch_env})), None),
    )
