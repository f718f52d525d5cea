"""A model of a cluster with faults, for the real runner and supervisor to act on. It has a clock of its own."""

from types import SimpleNamespace

from tests.support.samples import GIB, board, launch_spec, own_gpus
from tidegate.adapters.protocol.levers import Lever
from tidegate.controller.boot.phases import Misfit
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.budget.precautions import Relaunch, with_doubled_margin
from tidegate.controller.errors import EngineFailure, Lost, Refusal, Stalled, WrongAnswers
from tidegate.controller.replica import generation, launching, runner, succession
from tidegate.controller.replica.actions import Done, Silent
from tidegate.controller.replica.parts import Parts
from tidegate.controller.replica.setups import Setups
from tidegate.controller.replica.watch import Timeouts
from tidegate.controller.state.checkpoint import Booted, History
from tidegate.controller.state.commands import Commands
from tidegate.controller.state.lessons import Lessons
from tidegate.controller.state.profiles import Profiles
from tidegate.controller.tuning.pins import Pins
from tidegate.workers.spec import Ports

PATIENCE_S = 10
MAX_LOOKS = 3000
# Each with its weight. One that lasts ends by itself after a while.
FAULTS = {
    "dies": 4,
    "runs out": 2,
    "hangs": 3,
    "gives NaN": 1,
    "worker dies": 3,
    "restart": 3,
    "cold restart": 1,
    "apply": 3,
    "controller dies": 5,
    "stop": 0.3,
}
LASTING = {
    "worker freezes": 4,
    "link is cut": 2,
    "node is unfit": 1,
    "unkillable": 2,
    "boot fails": 1,
    "boot runs out": 2,
    "misfit": 1,
    "canary fails": 1,
}
NAMES, WEIGHTS = zip(*(FAULTS | LASTING).items(), strict=True)
BOOTED = Booted({}, {}, {}, agree(own_gpus(20), BudgetRequest(GIB)), None, 4096, "a report", "")


class Crash(BaseException):
    """The controller has died."""


class Rest(BaseException):
    """No fault is left, and a healthy engine serves."""


def nothing(*arguments, **options):
    pass


class Standby:
    """It stands in for a generation's keeper. Where faults are random, half of the standbys get to be full."""

    peak_factor, is_replacing, tend, take_refusal = 1, False, nothing, nothing

    def __init__(self, world):
        self._world, self.is_replaced = world, False
        self._start(world.setups.current)

    def _start(self, setup):
        world = self._world
        world.standbys_setup, self.is_full = setup, not world.script_is_given and world.rng.random() < 0.5

    def replace(self, preflight, why_not_full):
        self.is_replaced = True
        self._start(self._world.setups.wanted)

    def is_up_to_date(self):
        return self._world.rng.random() < 0.8

    def await_parked(self, check_commands):
        check_commands()
        if self._world.rng.random() < 0.1:
            raise EngineFailure("it has failed its checks")


class World:
    """It stands in for the workers, the launcher, the boot, the watch and the checkpoint's store."""

    def __init__(self, rng, faults=None):
        """`faults` strike one by one, each once a healthy engine serves. Without them, faults are random."""
        self.rng, self.now, self.looks = rng, 0.0, 0
        self.script, self.faults_left = faults, 0 if faults else rng.randint(1, 8)
        self.until = dict.fromkeys(LASTING, 0.0)
        self.engine = None  # or booting, unannounced, healthy, hung, dying, dead, out of memory
        self.worker_dead = self.operator_asked = self.has_served_since = False
        self.script_is_given = bool(faults)
        self.checkpoint, self.config, self.lessons = History("cuda"), "first", Lessons(clock=lambda: self.now)
        self.launches = []  # each with its config, and what it took from earlier ones
        self.takeovers = []  # each with whether it was for a new config

    def run(self, monkeypatch):
        """Return where it has come to rest."""
        clock = SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now, sleep=self._sleep)
        watcher = SimpleNamespace(look=self._watch, await_all=lambda: self._look(notices_a_hang=False))
        for module in (runner, generation, succession):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(launching, "Boot", self._boot)
        monkeypatch.setattr(generation, "StandbyKeeper", lambda *_: Standby(self))
        monkeypatch.setattr(succession, "take_over", self._take_over)
        monkeypatch.setattr(generation, "Watcher", lambda *_: watcher)
        while True:
            try:
                error = self._new_controller().run(nothing)
            except Crash:
                continue
            except Rest:
                assert not (self.checkpoint.on_trial or self.commands.change.is_set())
                return "ready"
            may_fail = not self.checkpoint.has_served or isinstance(error, WrongAnswers)
            assert self.commands.stop.is_set() or (str(error) and may_fail)
            return "stopped" if self.commands.stop.is_set() else "failed"

    def _new_controller(self):
        self.board, self.commands = board(), Commands()
        self.board.post(history=self.checkpoint)
        loop = SimpleNamespace(resume=nothing, control=None)
        tuning = SimpleNamespace(open=lambda *_: loop, start=nothing, close=nothing)
        parts = Parts(self.board, self.commands, Pins(), self.lessons, Profiles(), tuning)
        handover = SimpleNamespace(
            save=self._save, save_boot=nothing, restore_boot=lambda _: BOOTED, engines=(), engine_listen="a port"
        )
        reservation = SimpleNamespace(
            group=self._group,
            fit=nothing,
            dismiss_strays=nothing,
            ensure_workers=nothing,
            drain=self._end_engine,
            stop_engines=self._end_engine,
            remove=self._end_engine,
        )
        self.setups = Setups(self._setup(self.config), parts, handover)
        return runner.Runner(parts, reservation, handover, self.setups, runner.Gate(nothing, nothing))

    def _setup(self, config):
        boot = SimpleNamespace(
            layout=None, timeout_s=600, memory_fingerprint=config, ranks_fingerprint=config, with_floor=lambda _: config
        )
        launcher = SimpleNamespace(bundles=nothing, preflight=self._preflight, endpoint=lambda *_: "an endpoint")
        return SimpleNamespace(
            identity=self.board.snapshot.identity,
            launcher=launcher,
            launch=None,
            boot=boot,
            tuning=None,
            timeouts=Timeouts(2 * PATIENCE_S, 600),
            keep=lambda: setattr(self, "config", config),
            gateway="an address",
            standby=None,
        )

    def _group(self, layout, generation):
        return SimpleNamespace(
            generation=generation,
            addresses=("a node",),
            clear=self._clear,
            start=self._start,
            standby_for=self._standby_for,
        )

    def _save(self, even_if_unchanged=False):
        """A controller may die on either side of a checkpoint."""
        crashes = self.faults_left and self.rng.random() < 0.2 and self._strike_at_random()
        if not crashes or self.rng.random() < 0.5:
            history = self.board.snapshot.history
            assert 0 <= history.generation - self.checkpoint.generation <= 1
            self.checkpoint = history
        if crashes:
            raise Crash

    def _strike_at_random(self):
        self.faults_left -= 1
        (fault,) = self.rng.choices(NAMES, WEIGHTS)
        return self.strike(fault, self.rng.choice([3, 30, 200]))

    def strike(self, fault, for_s=0):
        """Return whether the controller dies."""
        endings = {"dies": "dead", "runs out": "out of memory", "hangs": "hung", "worker dies": "dead"}
        endings["gives NaN"] = "wrong"
        history = self.board.snapshot.history
        if fault in LASTING:
            self.until[fault] = self.now + for_s
        elif fault == "time passes":
            self.now += for_s
        elif fault in endings and self.engine == "healthy":
            self.engine, self.worker_dead = endings[fault], fault == "worker dies"
        elif fault in ("stop", "restart", "cold restart"):
            self.operator_asked = True
            for word in fault.split():
                getattr(self.commands, word).set()
        elif fault == "apply" and history.has_served and not history.on_trial and not self.commands.change.is_set():
            self.operator_asked = True
            self.setups.try_out(self._setup(f"after {len(self.launches)}"))
        return fault == "controller dies"

    def _has(self, fault):
        return self.now < self.until[fault]

    def _sleep(self, seconds):
        self.now += max(seconds, 5)

    def _clear(self, engines):
        self._end_engine()
        if self.engine and self._has("unkillable"):
            raise EngineFailure("the old processes have not ended")
        self.engine, self.worker_dead = None, False
        return ()

    def _preflight(self, *arguments):
        self.now += 5
        if self._has("node is unfit"):
            raise Refusal("a node is not fit")
        return [launch_spec()]

    def _standby_for(self, specs):
        """One stands by after some of the generations that have served."""
        has_standby, self.has_served_since = self.has_served_since and self.rng.random() < 0.5, False
        return Ports(2, 3) if has_standby and not self.script_is_given else ""

    def _start(self, specs):
        assert self.engine is None, "two engines at once"
        commands = self.commands
        self.engine = "booting"
        self.operator_asked = any(asked.is_set() for asked in (commands.stop, commands.restart, commands.change))
        return []

    def _boot(self, config, earlier, posted, group, check_commands):
        def run(first_knobs):
            self.now += 5
            self.launches.append((config, earlier))
            check_commands()
            if self._has("boot runs out"):
                raise Relaunch(EngineFailure("no room", True), with_doubled_margin(earlier.precautions, 80 * GIB))
            if self._has("misfit") and not earlier.misfits:
                raise Misfit(EngineFailure("no such attribute"), Lever.KV)
            if self._has("canary fails"):
                raise WrongAnswers("the canary has got NaN logits")
            if self._has("boot fails") or self._has("link is cut"):
                raise Lost("a worker is lost") if self._has("link is cut") else EngineFailure("it does not boot")
            self.engine = "unannounced"
            posted.post(sized=SimpleNamespace(budget=BOOTED.budget))
            return BOOTED

        return SimpleNamespace(run=run)

    def _take_over(self, posted, group, barrier, last, first_knobs, on_start):
        assert self.standbys_setup is self.setups.current, "a standby takes over with another config"
        self._end_engine()
        self.now += 1
        if self.worker_dead or self._has("link is cut") or self._has("unkillable"):
            raise Lost("a worker is lost")
        self.engine = None
        self._start(None)
        on_start([SimpleNamespace(handle=None, listen=launch_spec().listen)])
        self.takeovers.append(posted.snapshot.history.on_trial)
        self.engine = "unannounced"
        return last

    def _watch(self):
        self.engine = "healthy" if self.engine == "unannounced" else self.engine
        self.has_served_since = True
        commands, is_calm = self.commands, not self.faults_left and self.now > max(self.until.values())
        is_asked = any(asked.is_set() for asked in (commands.stop, commands.restart, commands.change))
        if is_calm and self.engine == "healthy" and not (self.worker_dead or is_asked):
            if not self.script:
                raise Rest
            for fault in self.script.pop(0):
                self.strike(*fault)
        return self._look(notices_a_hang=True)

    def _look(self, notices_a_hang):
        self.now, self.looks = self.now + 5, self.looks + 1
        assert self.looks < MAX_LOOKS, f"no rest: {self.checkpoint}"
        if self.worker_dead:
            raise Lost("a worker is lost")
        if self._has("link is cut"):
            return Silent("a worker does not answer", None)
        if self._has("worker freezes"):
            return Silent("a worker does not answer", self.engine in ("healthy", "unannounced"))
        if self.engine == "hung" and notices_a_hang:
            raise Stalled("a rank is stuck")
        if self.engine == "wrong":
            raise WrongAnswers("NaN came back")
        if self.engine not in ("healthy", "hung", "unannounced"):
            raise EngineFailure("a rank ended", out_of_memory=self.engine == "out of memory")
        return Done()

    def _end_engine(self, *arguments):
        assert self.engine != "healthy" or self.operator_asked, "a healthy engine is ended"
        self.engine = self.engine and "dying"
