"""A model of a cluster with faults, for the real supervisor to act on. It has a clock of its own."""

from tidegate.controller.budget.precautions import Precautions
from tidegate.controller.errors import EngineFailure, Lost, Refusal, Stalled
from tidegate.controller.replica import actions, supervisor
from tidegate.controller.replica.actions import Avoidable, CutShort, Done, Failed, Observation, Silent, Unfit
from tidegate.controller.state.checkpoint import History

PATIENCE_S = 10
MAX_STEPS = 1000
# Each with its weight. One that lasts ends by itself after a while.
FAULTS = {"dies": 4, "hangs": 3, "worker dies": 3, "restart": 3, "apply": 3, "controller dies": 5, "stop": 0.3}
LASTING = {
    "worker freezes": 4,
    "link is cut": 2,
    "node is unfit": 1,
    "unkillable": 2,
    "boot fails": 1,
    "boot runs out": 2,
}
NAMES, WEIGHTS = zip(*(FAULTS | LASTING).items(), strict=True)


def failed(error):
    return Failed(error, str(error))


class World:
    def __init__(self, rng):
        self.rng, self.now, self.faults_left = rng, 0.0, rng.randint(1, 8)
        self.until = dict.fromkeys(LASTING, 0.0)
        self.engine = None  # or booting, unannounced, healthy, hung, dying, dead
        self.worker_dead = self.stop = self.restart = self.apply = self.operator_asked = False
        self.checkpoint = History("cuda")

    def run(self):
        """Returns where it has come to rest."""
        state = supervisor.begin(self.checkpoint, PATIENCE_S)
        for _ in range(MAX_STEPS):
            crash = self._strike()
            if crash and self.rng.random() < 0.5:  # before the checkpoint
                state, crash = self._new_controller(), False
            self.checkpoint = state.history
            if isinstance(state.action, actions.ShutDown):
                self._end_engine()
                assert self.stop or (str(state.action.error) and not state.history.has_served)
                return "stopped" if self.stop else "failed"
            outcome = self._perform(state.action)
            if crash:  # before the outcome is seen
                state = self._new_controller()
                continue
            seen = Observation(outcome, self.now, stop=self.stop, restart=self.restart, change=self.apply)
            self.restart = False
            before, state = state, supervisor.step(state, seen)
            assert 0 <= state.history.generation - before.history.generation <= 1
            calm = not self.faults_left and self.now > max(self.until.values())
            if calm and isinstance(state.action, actions.Watch) and self.engine == "healthy" and not self.worker_dead:
                assert not (state.history.on_trial or self.apply)
                return "ready"
        raise AssertionError(f"no rest: {state}")

    def _strike(self):
        """Returns whether the controller dies."""
        if not self.faults_left or self.rng.random() > 0.35:
            return False
        self.faults_left -= 1
        (fault,) = self.rng.choices(NAMES, WEIGHTS)
        if fault in LASTING:
            self.until[fault] = self.now + self.rng.choice([3, 30, 200])
        elif fault in ("dies", "hangs", "worker dies") and self.engine == "healthy":
            self.engine, self.worker_dead = "hung" if fault == "hangs" else "dead", fault == "worker dies"
        elif fault in ("stop", "restart") or (
            fault == "apply" and self.checkpoint.has_served and not self.checkpoint.on_trial
        ):
            setattr(self, fault, True)
            self.operator_asked = True
        return fault == "controller dies"

    def _new_controller(self):
        self.stop = self.restart = self.apply = False
        return supervisor.begin(self.checkpoint, PATIENCE_S)

    def _has(self, fault):
        return self.now < self.until[fault]

    def _perform(self, action):
        self.now += 5
        match action:
            case actions.Adopt() | actions.Watch():
                return self._look(notices_a_hang=isinstance(action, actions.Watch))
            case actions.Prepare():
                self._end_engine()
                if self._has("node is unfit") or (self.engine and self._has("unkillable")):
                    return Unfit(Refusal("a node is not fit"))
                self.engine, self.worker_dead = None, False
            case actions.Launch():
                return self._launch()
            case actions.Announce():
                self.engine = "healthy" if self.engine == "unannounced" else self.engine
            case actions.Drain() | actions.EndEngine():
                self._end_engine()
            case actions.Switch() | actions.Revert():
                self._end_engine()
                self.apply &= isinstance(action, actions.Revert)
            case actions.Wait():
                self.now += 0 if self.stop or self.restart else action.seconds
        return Done()

    def _look(self, notices_a_hang):
        if self.worker_dead:
            return failed(Lost("a worker is lost"))
        if self._has("link is cut"):
            return Silent("a worker does not answer", None)
        if self._has("worker freezes"):
            return Silent("a worker does not answer", self.engine in ("healthy", "unannounced"))
        if self.engine == "hung" and notices_a_hang:
            return failed(Stalled("a rank is stuck"))
        return Done() if self.engine in ("healthy", "hung", "unannounced") else failed(EngineFailure("a rank ended"))

    def _launch(self):
        assert self.engine is None, "two engines at once"
        self.engine, self.operator_asked = "booting", self.stop or self.restart or self.apply
        if self.operator_asked:
            return CutShort()
        if self._has("boot runs out"):
            return Avoidable(failed(EngineFailure("no room", out_of_memory=True)), str(Precautions(512)))
        if self._has("boot fails") or self._has("link is cut"):
            return failed(Lost("a worker is lost") if self._has("link is cut") else EngineFailure("it does not boot"))
        self.engine = "unannounced"
        return Done()

    def _end_engine(self):
        assert self.engine != "healthy" or self.operator_asked, "a healthy engine is ended"
        self.engine = self.engine and "dying"
