"""The controller as a child of the agent, which replaces it for as long as that can help."""

import json
import os
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tidegate.controller.processes.family import HURRY_SIGNAL, program
from tidegate.controller.processes.ray_child import RayChild
from tidegate.controller.state.run_folder import RunFolder
from tidegate.workers.agent.children import RestartedChild, say
from tidegate.workers.runtimes.guard import Guarded

FIRST_WAIT_S = 0.25
MAX_WAIT_S = 30
STABLE_S = 60
FIRST_BOOT_TRIES = 3
SUCCESSOR_TRIES = 8


@dataclass(frozen=True)
class Final:
    """No other controller is to start."""

    status: int
    is_unfinished: bool = False  # the deployment is to end, and no controller has seen to that


def judge(facts: Mapping[str, Any], in_a_row: int, is_stopping: bool, keeps_engine: bool) -> Final | None:
    """Decide what follows a controller's end, from what the controllers have told. None is another controller.

    With `keeps_engine`, the engine would end with this agent, so it never gives up on one that has served.
    """
    status, has_served = facts.get("status"), facts.get("served")
    if status is not None:
        is_unwatched = status != 0 and "name" in facts and not facts.get("nothing_left")
        may_try_again = is_stopping or in_a_row < SUCCESSOR_TRIES or (has_served and keeps_engine)
        if not (is_unwatched and may_try_again):
            return Final(status)
    if is_stopping or facts.get("stopping") or facts.get("nothing_left"):
        return Final(0, is_unfinished=True)
    if "name" not in facts or (in_a_row >= FIRST_BOOT_TRIES and not has_served):
        return Final(1, is_unfinished=True)
    return None


class ControllerChild(RestartedChild):
    """It gets the agent's stops, and is replaced with the agent's Ray if there is one."""

    def __init__(self, run: RunFolder, own_command: str, env: Mapping[str, str], stops: Callable[[], int]) -> None:
        super().__init__()
        self._run = run
        self._own_command = own_command
        self._env = env
        self._stops = stops
        told, self._news = os.pipe()
        os.set_blocking(told, False)
        self._told = os.fdopen(told, "rb", buffering=0)
        self._stdin = os.dup(0)  # the config may come through it
        self._started_at = 0.0
        self._in_a_row = self._passed_stops = self._ray_endings = 0
        self._ray: RayChild | None = None
        self.facts: dict[str, Any] = {}
        self.final: Final | None = None

    def depend_on(self, ray: RayChild, address: str) -> None:
        self._ray = ray
        self.facts["ray_address"] = address

    def tend(self) -> None:
        self._read_news()
        super().tend()
        if self._stops() <= self._passed_stops or self.final:
            return
        if self._process is None or (self._ray and not self._ray.is_up):
            self.final = Final(0, is_unfinished=True)
        else:
            self._process.popen.send_signal(HURRY_SIGNAL if self._passed_stops else signal.SIGTERM)
            self._passed_stops += 1

    def end(self) -> None:
        self.kill()

    def is_wanted(self) -> bool:
        return self.final is None and not self._stops()

    def start(self) -> Guarded:
        self._started_at = time.monotonic()
        self._ray_endings = self._ray.endings if self._ray else 0
        descriptors = [self._news, self._stdin]
        arguments = [str(self._run.path), *map(str, descriptors), json.dumps(self.facts), self._own_command]
        return Guarded([*program("controller"), *arguments], env=self._env, pass_fds=descriptors)

    def fault(self) -> str | None:
        has_lost_ray = self._ray is not None and self._ray.endings > self._ray_endings
        return "has lost its Ray" if has_lost_ray else None

    def after_end(self, ending: str) -> float:
        self._read_news()
        was_stable = time.monotonic() - self._started_at > STABLE_S and self.facts.get("served")
        self._in_a_row = 1 if was_stable else self._in_a_row + 1
        self.final = judge(self.facts, self._in_a_row, self._stops() > 0, keeps_engine=self._ray is not None)
        self.facts.pop("status", None)
        wait_s: float = min(MAX_WAIT_S, FIRST_WAIT_S * 2 ** min(self._in_a_row - 1, 10))
        if self.final is None:
            say(f"The controller {ending}. The engine runs on, and a new controller starts in {wait_s:g} s.")
        elif self.final == Final(1, is_unfinished=True) and not (self._ray and self._ray.failure):
            say(f"error: the controller {ending}")
        return wait_s

    def _read_news(self) -> None:
        for line in (self._told.read() or b"").splitlines():
            self.facts.update(json.loads(line))
