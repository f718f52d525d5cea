"""The real keeper, relay, runners and checkpoints, over simulated engines of eight ranks. Time is real, and short."""

import dataclasses
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from tests.support.samples import GIB, board, launch_spec, own_gpus
from tests.support.serve import eventually
from tests.support.world import Crash, nothing
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.config.changes import Revision
from tidegate.controller.config.schema import Gateway
from tidegate.controller.errors import EngineFailure, Lost, WrongAnswers
from tidegate.controller.fleet import keeper, relay
from tidegate.controller.fleet.member import Member
from tidegate.controller.fleet.roster import Roster
from tidegate.controller.fleet.step import Wanted
from tidegate.controller.replica import generation, launching, supervisor
from tidegate.controller.replica.actions import Done
from tidegate.controller.replica.gateway_files import GatewayFiles
from tidegate.controller.replica.handover import Handover, LaunchSettings
from tidegate.controller.replica.parts import Parts
from tidegate.controller.replica.setups import Setup
from tidegate.controller.replica.watch import Timeouts
from tidegate.controller.state.checkpoint import Booted, History, Placed
from tidegate.controller.state.commands import Commands
from tidegate.controller.state.lessons import Lessons
from tidegate.controller.state.profiles import Profiles
from tidegate.controller.state.run_folder import RunFolder
from tidegate.controller.tuning.pins import Pins
from tidegate.workers.gateway.directions import Bounds, Gate, GatewayView
from tidegate.workers.runtimes.secrecy import Secrets
from tidegate.workers.spec import Address, AgentHandle

RANKS = 8
LISTEN = Address("127.0.0.1", 8000)
BOOTED = Booted({}, {}, {}, None, None, 4096, None, "")


class Fleet:
    """A config is a name. `broken` has the pairs of a name and a replica that do not boot.

    `wrong` has the replicas that fail their canary, and `lost` those whose node cannot be reached.
    """

    def __init__(self, monkeypatch, folder, count, look_s=0.005):
        self.engines = {}  # by replica: its config's name, or None once it has died
        self.changing = threading.Lock()
        self.memos = {}  # by replica and key, as the agents have them
        self.broken, self.wrong, self.lost, self.launches = set(), set(), set(), []
        self.deputies = {}  # the directions of the gateways on other nodes than the first, by replica
        self.kept, self.directions, self.pauses = ("first", count), None, 0
        self.look_s, self._folder = look_s, folder
        monkeypatch.setattr(launching, "Boot", lambda *arguments: SimpleNamespace(run=lambda _: self._boot(*arguments)))
        monkeypatch.setattr(generation, "Watcher", lambda _, group, *__: group)
        monkeypatch.setattr(supervisor, "back_off_s", lambda _: 0)
        monkeypatch.setattr(keeper, "STEP_EVERY_S", look_s)
        monkeypatch.setattr(relay, "RELAY_S", look_s)

    def __enter__(self):
        self._start_controller()
        return self

    def __exit__(self, *_):
        self.keeper.first.parts.commands.stop.set()
        self.error = self.ending.result(60)
        assert not any(self.engines.values()), "a stop has left an engine"

    def apply(self, name, count, has_room=True):
        target, running = self._target(name, count), self.kept[1]
        extra = running if has_room and count >= running else None
        return self.keeper.roll_out(dataclasses.replace(target, wanted=dataclasses.replace(target.wanted, extra=extra)))

    def kill(self, replica):
        with self.changing:
            if replica in self.engines:
                self.engines[replica] = None

    def replace_controller(self):
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("replica ")]
        self._is_dead.set()
        assert isinstance(self.ending.exception(60), Crash)
        for thread in threads:
            thread.join(60)
        self._start_controller()

    def await_rest(self):
        """Return the config that every replica then serves, and their count."""

        def is_at_rest():
            assert not self.ending.done(), self.ending.result()
            name, count = self.kept
            directions = self.directions
            is_open = directions and directions.gate == Gate.OPEN and not directions.away
            is_whole = is_open and [upstream.revision for upstream in directions.upstreams] == [name] * count
            is_idle = self.keeper.has_been_whole and len(self.roster.others) == count - 1 and not self.roster.rollout
            return is_whole and is_idle and self.engines == dict.fromkeys(range(count), name)

        eventually(is_at_rest, 120, self.look_s)
        return self.kept

    def _start_controller(self):
        self._is_dead, self.roster, self.directions = threading.Event(), Roster(), None
        target = self._target(*self.kept)
        first = self._enlist(0, target.setup_of(0), {})
        self.keeper = keeper.Keeper(first, target, self._enlist, self.roster)
        self.ending = ThreadPoolExecutor(1).submit(self.keeper.run, first.handover.others, nothing)

    def _target(self, name, count):
        setups = {}

        def setup_of(replica):
            if replica not in setups:
                setups[replica] = self._setup(name, count, replica)
            return setups[replica]

        return keeper.Target(setup_of, Wanted((Revision(name),) * count))

    def _setup(self, name, count, replica):
        is_dead = self._is_dead

        def keep():
            if replica == 0 and not is_dead.is_set():
                self.kept = name, count

        engine = SimpleNamespace(ready_paths=["/health"])
        boot = SimpleNamespace(
            engine=engine, layout=None, memory_fingerprint=name, ranks_fingerprint=name, with_floor=lambda _: name
        )
        specs = [launch_spec(replica=replica, served_name=name)]
        launcher = SimpleNamespace(bundles=nothing, preflight=lambda *_: specs, endpoint=lambda *_: "http://there")
        identity = dataclasses.replace(board().snapshot.identity, replica=replica, replicas=count)
        launch = LaunchSettings({"name": name}, Secrets([]))
        gateway = (LISTEN, Bounds(), GatewayFiles(Gateway(), self._folder))
        return Setup(identity, launcher, launch, boot, None, Timeouts(20, 600), *gateway, name, Revision(name), keep)

    def _enlist(self, number, setup, pin_values):
        posted, pins = board(), Pins()
        posted.post(identity=setup.identity, history=History("cuda"))
        pins.restore(pin_values)
        loop = SimpleNamespace(resume=nothing, control=None)
        tuning = SimpleNamespace(open=lambda *_: loop, start=nothing, close=nothing)
        workers = _Workers(self, number, self._is_dead)
        handover = Handover(setup.launch, workers, RunFolder(self._folder / "none"), posted, pins)
        handover.restore(on_silence=None)
        return Member(number, Parts(posted, Commands(), pins, Lessons(), Profiles(), tuning), workers, handover, setup)

    def _boot(self, name, carryover, posted, group, check_commands):
        time.sleep(self.look_s)
        check_commands()
        if (name, group.replica) in self.broken:
            raise EngineFailure("it does not boot")
        if group.replica in self.wrong:
            raise WrongAnswers("it fails the canary")
        assert agree(own_gpus(*range(20, 20 + RANKS)), BudgetRequest(GIB)).limited_by == 0
        self.launches.append((name, group.replica))
        return BOOTED


class _Workers:
    """One replica's reservation, group and watcher. All of a dead controller's calls fail."""

    addresses = ("127.0.0.1",)
    fit = dismiss_strays = resume = nothing

    def __init__(self, fleet, replica, is_dead):
        self._fleet, self.replica, self._is_dead = fleet, replica, is_dead
        self.placed = Placed(agents=(AgentHandle(f"agent {replica}", 1, Address(f"node {replica}", 1)),))
        self._left = ()

    def ensure_workers(self, commands, say, *_):
        while self.replica in self._fleet.lost:
            say("waiting for a node to come back")
            commands.check_config()
            self._require_controller()
            time.sleep(self._fleet.look_s)

    def strays_of(self, replica):
        return _Strays(self._fleet, replica)

    def take_strays(self):
        left, self._left = self._left, ()
        return left

    def add_strays(self, left):
        """It is placed on the same node, whose next launch ends what runs there."""
        self._fleet.engines.pop(self.replica, None)

    def group(self, layout, generation):
        self.generation = generation
        return self

    def remember(self, key, version, memo):
        if not self._is_dead.is_set():
            self._fleet.memos[self.replica, key] = tuple(json.loads(json.dumps([version, memo])))

    remember_in_first = remember

    def recall(self, key):
        memo = self._fleet.memos.get((self.replica, key))
        return [memo] if memo else [], False

    def start(self, specs):
        self._require_controller()
        assert self.replica not in self._fleet.engines, "two engines at once"
        self._fleet.engines[self.replica] = specs[0].served_name
        return []

    def standby_for(self, specs):
        return ""

    def engine_key(self):
        return f"key of {self.replica}"

    def look(self):
        time.sleep(self._fleet.look_s)
        self._require_controller()
        if self.replica in self._fleet.lost:
            raise Lost("its node is lost")
        if not self._fleet.engines.get(self.replica):
            raise EngineFailure("a rank ended")
        return Done()

    await_all = look

    def clear(self, *_):
        self._require_controller()
        with self._fleet.changing:
            if self.replica not in self._fleet.lost:
                self._fleet.engines.pop(self.replica, None)
        return ()

    drain = stop_engines = clear

    def remove(self):
        assert self.replica or self._fleet.engines.keys() <= {0}, "the gateway ends while another replica runs"
        self.clear()
        self._left = self.placed.agents if self.replica in self._fleet.lost else ()
        for key in [key for key in self._fleet.memos.copy() if key[0] == self.replica]:
            del self._fleet.memos[key]

    def direct_gateway(self, directions):
        fleet = self._fleet
        if self.replica in fleet.lost:
            return None
        if self.replica and directions.listen:
            fleet.deputies[self.replica] = directions
        elif self.replica:
            fleet.deputies.pop(self.replica, None)
        elif not self._is_dead.is_set():
            was_open = fleet.directions and fleet.directions.gate == Gate.OPEN
            fleet.pauses += bool(was_open and directions.gate == Gate.HOLDING)
            fleet.directions = directions
        return GatewayView(1, LISTEN)

    def _require_controller(self):
        if self._is_dead.is_set():
            raise Crash


class _Strays:
    def __init__(self, fleet, replica):
        self._fleet, self._replica, self.agents = fleet, replica, ()

    def update(self, left, in_use):
        self.agents = (*self.agents, *left)

    def dismiss(self):
        if self.agents and self._replica not in self._fleet.lost:
            self._fleet.engines.pop(self._replica, None)
            self.agents = ()
