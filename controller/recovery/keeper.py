"""Keep one deployment serving until it is stopped: adopt or launch, watch, and launch again after a failure."""

import threading
import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry

from tidegate.controller import launching, sources
from tidegate.controller.boot import Boot, put_in_service
from tidegate.controller.deployment import Deployment, State
from tidegate.controller.errors import Lost, Stalled, Stopped, TidegateError
from tidegate.controller.group import LOST_S, Group
from tidegate.controller.preflight import Blueprint
from tidegate.controller.processes.folder import RunFolder
from tidegate.controller.recovery import incidents, stalls
from tidegate.controller.recovery.journal import KEPT_INCIDENTS, Journal
from tidegate.controller.recovery.memory import Memory
from tidegate.controller.recovery.precautions import Precautions, Relaunch
from tidegate.controller.reservation import Reservation
from tidegate.workers.spec import LaunchSpec

WATCH_EVERY_S = 0.25
RECHECK_S = 10
FIRST_BOOT_TRIES = 3
MAX_RELAUNCHES = 4


class Keeper:
    _reservation: Reservation
    _memory: Memory

    def __init__(
        self,
        deployment: Deployment,
        blueprint: Blueprint,
        run: RunFolder,
        launcher: launching.Launcher,
        registry: CollectorRegistry,
        on_ready: Callable[[Deployment], None],
    ) -> None:
        self._deployment, self._blueprint, self._launcher = deployment, blueprint, launcher
        self._run, self._registry, self._on_ready = run, registry, on_ready
        self._name = deployment.config.deployment_name

    def take_charge(self) -> None:
        """Of the workers that are there, or of a new reservation. A refusal leaves everything as it was."""
        if (found := Reservation.find(self._name)) is not None:
            self._hold(found)
            if self._memory.restore():
                return
            found.dissolve()
        self._journal.device, bundles = self._launcher.plan()
        self._hold(Reservation.reserve(self._name, bundles))

    def run(self) -> None:
        """Returns after a stop and raises after a terminal failure, with nothing left. A crash leaves it serving."""
        deployment = self._deployment
        try:
            self._keep_serving()
        except Stopped:
            if deployment.state == "ready":
                self._drain("stopping", "finishing the running requests; Ctrl-C again drops them")
            else:
                deployment.enter("stopping", "ending the boot")
        except TidegateError as error:
            deployment.enter("failed", str(error).partition("\n")[0])
            self._reservation.dissolve()
            raise
        self._reservation.dissolve()

    @property
    def _journal(self) -> Journal:
        return self._deployment.journal

    @property
    def _precautions(self) -> Precautions:
        return self._deployment.lessons.precautions(self._blueprint.memory_fingerprint(self._journal.device))

    def _hold(self, reservation: Reservation) -> None:
        self._reservation, self._memory = reservation, Memory(self._deployment, self._blueprint, reservation, self._run)
        self._deployment.pins.on_change = self._memory.save

    def _keep_serving(self) -> None:
        adopting = self._journal.generation > 0
        while True:
            try:
                group = self._adopt() if adopting else None
                self._watch(group or self._launch())
                self._journal.restarts[incidents.OPERATOR] += 1
                self._drain("restarting", "finishing the running requests, as the operator asked")
                self._deployment.restart_requested.clear()
            except Relaunch as relaunch:
                self._try_again(relaunch)
            except TidegateError as error:
                self._recover_from(error)
            adopting = False

    def _adopt(self) -> Group | None:
        deployment = self._deployment
        if (booted := self._memory.restore_boot()) is None:
            if self._journal.serving:
                raise Lost("the first worker was lost while no controller was running")
            deployment.events.add("adopted", "the last controller left no serving engine, so it is launched again")
            return None
        group = deployment.group = self._reservation.group(deployment.config.layout, deployment.generation)
        deployment.hellos = dict(booted.hellos)
        group.check(deployment.record, 0, LOST_S)
        put_in_service(deployment, self._blueprint, group, booted).resume(sources.from_registry(self._registry))
        deployment.events.add("adopted", f"took over generation {deployment.generation} with no reload")
        return group

    def _launch(self) -> Group:
        deployment, journal = self._deployment, self._journal
        group, specs = self._prepare()
        journal.generation, journal.serving = group.generation, False
        deployment.begin(group)
        self._memory.save()
        journal.remains += tuple(zip(group.addresses, group.start(specs), strict=True))
        self._memory.save()
        self._memory.save_boot(Boot(deployment, self._blueprint, group, journal.device, self._precautions).run())
        return group

    def _prepare(self) -> tuple[Group, list[LaunchSpec]]:
        """Once it has run, a cluster that is not fit for a launch is waited for."""
        deployment, journal = self._deployment, self._journal
        while True:
            try:
                self._reservation.staff(deployment.check_stop, deployment.booting, patient=journal.generation > 0)
                self._memory.save()
                group = self._reservation.group(deployment.config.layout, journal.generation + 1)
                if journal.generation:
                    group.clear(journal.remains)
                    journal.remains = tuple(left for left in journal.remains if left[0] not in group.addresses)
                return group, self._launcher.preflight(group, journal.device, self._precautions, deployment.events)
            except TidegateError as error:
                if not journal.generation:
                    raise
                deployment.booting(f"cannot launch yet: {error}")
                self._pause(RECHECK_S)

    def _watch(self, group: Group) -> None:
        """Returns if the operator asks for a restart."""
        deployment, journal, steering = self._deployment, self._journal, self._deployment.steering
        assert steering is not None
        greet, journal.has_served, journal.serving = not journal.has_served, True, True
        journal.failures *= not greet
        deployment.restart_requested.clear()
        self._memory.save()
        deployment.enter("ready", f"serving at {deployment.endpoint}")
        if greet:
            self._on_ready(deployment)
        # A knob change waits for the running step, and watching must not.
        read = sources.reader(deployment, self._registry)
        threading.Thread(target=steering.keep_tuning, args=(read,), name="tuner", daemon=True).start()
        timeout_s, started = deployment.config.stall_timeout_s, time.monotonic()
        watch = stalls.Watch(started)
        while not deployment.restart_requested.is_set():
            deployment.check_stop()
            group.check(deployment.record, WATCH_EVERY_S, LOST_S)
            compiling = (deployment.compiling(), deployment.config.boot_timeout_s)
            verdict = stalls.judge(watch, time.monotonic(), deployment.samples(), timeout_s, *compiling)
            if isinstance(verdict, stalls.Stall):
                raise Stalled(f"rank {verdict.rank} on {group.node_of(verdict.rank)}: {verdict.reason}")
            if (watch := verdict).ask_now:
                group.nudge(steering.knobs, timeout_s / 4)
            if time.monotonic() - started > incidents.STABLE_S:
                journal.failures = 0
            if journal.events[-1] != deployment.events.all()[-1]:
                self._memory.save()

    def _try_again(self, relaunch: Relaunch) -> None:
        deployment, journal = self._deployment, self._journal
        deployment.lessons.keep_precautions(self._blueprint.memory_fingerprint(journal.device), relaunch.precautions)
        if journal.failures >= MAX_RELAUNCHES:
            self._recover_from(relaunch.cause)
            return
        journal.failures += 1
        deployment.events.add("warning", str(relaunch).partition("\n")[0])
        deployment.withdraw(
            "restarting" if journal.has_served else "starting", f"launching again with {relaunch.precautions}"
        )
        self._memory.save()
        self._reservation.stop_engines()

    def _recover_from(self, error: TidegateError) -> None:
        """A first boot that fails is a mistake to be mended, unless the cluster was to blame."""
        deployment, journal = self._deployment, self._journal
        deployment.check_stop()
        journal.failures, journal.serving = journal.failures + 1, False
        if not (
            journal.has_served
            or (isinstance(error, Lost) and journal.generation and journal.failures < FIRST_BOOT_TRIES)
        ):
            raise error
        cause, gist = incidents.cause_of(error), deployment.events.scrub(str(error)).partition("\n")[0]
        incident = incidents.Incident(time.time(), journal.generation, cause, gist, deployment.last_words())
        journal.incidents = (*journal.incidents, incident)[-KEPT_INCIDENTS:]
        journal.restarts[cause] += 1
        journal.caution = min(incidents.MAX_CAUTION, journal.caution + (cause == incidents.OUT_OF_MEMORY))
        wait_s = incidents.back_off_s(journal.failures)
        deployment.events.add("failure", "\n".join([str(incident), *str(error).splitlines()[1:]]))
        deployment.withdraw("restarting", f"{gist}; launching again" + (f" in {wait_s:g} s" if wait_s else ""))
        self._memory.save()
        self._reservation.stop_engines()
        self._pause(wait_s)

    def _drain(self, state: State, detail: str) -> None:
        self._journal.serving = False
        self._deployment.withdraw(state, detail)
        self._memory.save()
        self._reservation.drain(self._deployment.hurry_requested.is_set)

    def _pause(self, seconds: float) -> None:
        """`tidegate restart` cuts it short."""
        deployment, deadline = self._deployment, time.monotonic() + seconds
        while time.monotonic() < deadline and not deployment.restart_requested.wait(WATCH_EVERY_S):
            deployment.check_stop()
        deployment.restart_requested.clear()
