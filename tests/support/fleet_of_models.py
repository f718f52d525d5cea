"""The simulated fleet under `models`, with the real turns. All share one GPU of 100 bytes, and no cache moves."""

import dataclasses
import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from tests.support import fleet
from tests.support.serve import eventually
from tests.support.world import nothing
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.cluster.seating import Seating, Wish
from tidegate.controller.config.changes import Revision
from tidegate.controller.config.entries import Listing
from tidegate.controller.errors import EngineFailure
from tidegate.controller.fleet import holdings, keeper, turns
from tidegate.controller.fleet.roster import Roster, by_model, state_of_model
from tidegate.controller.fleet.step import Wanted
from tidegate.controller.fleet.target import Target
from tidegate.controller.replica import front, runner, sleeping
from tidegate.controller.state.checkpoint import Devices, Seats
from tidegate.workers.gateway.directions import EngineKeys, GatewayView, ModelView
from tidegate.workers.spec import Origin

GPU_BYTES, GPU = 100, ("node", "0")


@dataclasses.dataclass(frozen=True)
class Model:
    size_bytes: int = 30
    start: str = "always"
    idle_stop_s: float | None = None
    version: str = ""  # with "broken" it does not boot
    standby: bool | None = None
    image_keys: tuple[str, ...] = ()
    replicas: int = 1
    sleeping_bytes: int | None = None  # what it keeps in a sleep, if it can sleep


class FleetOfModels(fleet.Fleet):
    def __init__(self, monkeypatch, folder, **models):
        super().__init__(monkeypatch, folder, 0)
        self.kept, self.seats = models, Seats((Devices(GPU[0], GPU[1:]),))
        self.models = {}  # by name, as last launched
        self.taken = {}  # bytes, by replica
        self.waiting, self.asked = {}, {}  # counts of requests, by name
        self.files = Origin()
        self.told_keys = []  # all that the gateway has been told
        monkeypatch.setattr(holdings, "holding_of", self._holding)
        monkeypatch.setattr(holdings, "holding_asleep", lambda now, seat: self._holding(now, seat, None))
        monkeypatch.setattr(runner, "Nap", functools.partial(_Nap, self))
        monkeypatch.setattr(turns, "IDLE_S", 0.05)
        monkeypatch.setattr(front, "LOOK_EVERY_S", self.look_s)
        monkeypatch.setattr(runner, "WATCH_EVERY_S", self.look_s)
        monkeypatch.setattr(fleet, "_Workers", _Workers)

    def apply(self, **models):
        return self.keeper.roll_out(self._target(models))

    def ask(self, name):
        """Wait as a request does, and return the failure, if it gets one."""

        def answer():
            if (directions := self.directions) is None:  # a new controller has not spoken yet
                return None
            listed = next(model for model in directions.models if model.name == name)
            serving = {upstream.replica for upstream in directions.upstreams} - set(directions.away)
            return listed.failure or (serving & set(listed.replicas) and "served")

        eventually(lambda: self.directions, every_s=self.look_s)
        self.waiting[name], self.asked[name] = 1, self.asked.get(name, 0) + 1
        try:
            return eventually(answer, 30, self.look_s)
        finally:
            self.waiting[name] = 0

    def states(self):
        models = by_model(self.roster.snapshots(self.keeper.first.parts.board.snapshot))
        return {name: state_of_model(replicas) for name, replicas in models.items()}

    def await_states(self, **states):
        eventually(
            lambda: self.keeper.has_been_whole and not self.roster.rollout and self.states() == states, 30, self.look_s
        )

    def _start_controller(self):
        self._is_dead, self.roster, self.directions = threading.Event(), Roster(), None
        self._seating = Seating(self.seats, lambda seats: setattr(self, "seats", seats))
        target = self._target(self.kept)
        first = self._enlist(0, target.setup_of(0), {})
        self.keeper = keeper.Keeper(first, target, self._enlist, self.roster, self._seating)
        self.ending = ThreadPoolExecutor(1).submit(self.keeper.run, first.handover.others, nothing)

    def _enlist(self, number, setup, pin_values):
        """One that rests or waits for its turn calls no worker, and must die with its controller too."""
        member = super()._enlist(number, setup, pin_values)
        check_commands = member.parts.commands.check
        member.parts.commands.check = lambda: member.reservation._require_controller() or check_commands()
        return member

    def _target(self, models):
        own = self._setup("front", 1, 0)
        identity = dataclasses.replace(own.identity, models=tuple(models))
        setups = {0: dataclasses.replace(own, identity=identity, keep=lambda: setattr(self, "kept", models))}
        targets = {}
        for name, model in models.items():
            listing = Listing(name=name, start=model.start, idle_stop_s=model.idle_stop_s)
            numbers = range(listing.base, listing.base + model.replicas)
            setups |= {number: self._setup_of_model(listing, model, number) for number in numbers}
            targets[listing.base] = Target(setups.get, Wanted(tuple(setups[number].revision for number in numbers)))
        return Target(setups.get, Wanted((own.revision,)), models=targets)

    def _setup_of_model(self, listing, model, number):
        setup = self._setup(listing.name + model.version, model.replicas, number)
        specs = setup.launcher.preflight()
        setup.launcher.__dict__.update(
            preflight=lambda *_: [dataclasses.replace(specs[0], origin=self.files)],
            seat=lambda _: self._seating.take(number, [Wish(1)]),
            client_keys=lambda *_: EngineKeys(model.image_keys),
            weights_bytes=None,
            has_unified_memory=False,
            knows_its_files=True,
        )
        setup.boot.__dict__.update(request=BudgetRequest(0), with_floor=lambda _: (listing.name, model))
        identity = dataclasses.replace(setup.identity, model_name=listing.name, is_on_demand=listing.is_on_demand)
        revision = Revision(f"{model.size_bytes} {model.version}")
        return dataclasses.replace(setup, identity=identity, revision=revision, listing=listing, standby=model.standby)

    def _boot(self, settings, carryover, posted, group, check_commands):
        def pause(is_over):
            while not is_over():
                check_commands()
                time.sleep(self.look_s)

        name, model = settings
        carryover.await_turn(pause)
        if model.version == "broken":
            raise EngineFailure("it does not boot")
        self.models[name] = model
        self.take(group.replica, name, model)
        time.sleep(self.look_s)
        self.launches.append(name + model.version)
        return fleet.BOOTED

    def take(self, replica, name, model):
        others_bytes = sum(size for other, size in self.taken.copy().items() if other != replica)
        if others_bytes + model.size_bytes > GPU_BYTES:
            self.launches.append(f"{name} is short")
            raise EngineFailure("out of memory", out_of_memory=True)
        self.taken[replica] = model.size_bytes

    def _holding(self, now, seat, appetite):
        spare = {GPU: (0, GPU_BYTES - sum(self.taken.copy().values()))}
        sleeping_bytes = self.models[now.identity.model_name].sleeping_bytes
        sleeping = None if sleeping_bytes is None else {GPU: sleeping_bytes}
        return holdings.Holding(spare, {GPU: 0}, {GPU: self.taken.get(now.identity.replica, 0)}, None, False, sleeping)


class _Nap(sleeping.Nap):
    """The real one, but for what the ranks do."""

    def __init__(self, fleet, *arguments):
        super().__init__(*arguments)
        self._fleet, self._name = fleet, self._board.snapshot.identity.model_name

    def _fall_asleep(self):
        self._fleet.taken[self._group.replica] = self._fleet.models[self._name].sleeping_bytes

    def _pause(self, is_over):
        while not is_over():
            self._parts.commands.check()
            if self._group.replica not in self._fleet.taken:
                raise EngineFailure("a rank has ended")
            time.sleep(self._fleet.look_s)

    def _wake(self, knobs):
        self._fleet.take(self._group.replica, self._name, self._fleet.models[self._name])
        self._fleet.launches.append(f"{self._name} wakes")


class _Workers(fleet._Workers):
    """What a model has taken stays with its agent when only its engine ends."""

    def has_lost_workers(self):
        self._require_controller()
        return False

    def change_in_files(self, setup_s):
        return "" if self._fleet.files == Origin() else "a file has changed"

    def inspect(self, specs, check_stop):
        return [SimpleNamespace(origin=self._fleet.files)]

    def close(self):
        self.clear()
        self._fleet.taken.pop(self.replica, None)

    def remove(self):
        super().remove()
        self._fleet.taken.pop(self.replica, None)

    def direct_gateway(self, directions):
        super().direct_gateway(directions)
        self._fleet.told_keys.append(directions.engine_keys)
        waiting, asked = self._fleet.waiting.copy(), self._fleet.asked.copy()
        models = tuple(ModelView(name, count, count, asked.get(name, 0)) for name, count in waiting.items())
        return GatewayView(1, fleet.LISTEN, models=models)
