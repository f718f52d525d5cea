"""The life of a controller: listen, connect to Ray, become the one controller of its name, and keep it serving."""

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tidegate.controller.admin.metrics import metrics_server
from tidegate.controller.admin.server import admin_server
from tidegate.controller.cluster.connection import connected
from tidegate.controller.config import models
from tidegate.controller.config.changes import revision_of
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.controller.errors import Refusal
from tidegate.controller.fleet.roster import Roster
from tidegate.controller.processes import wiring
from tidegate.controller.processes.family import HURRY_SIGNAL, RAY_IS_UP, Family, is_embedded
from tidegate.controller.processes.recording import Recorder
from tidegate.controller.replica.parts import Parts
from tidegate.controller.state import last_folders
from tidegate.controller.state.board import Board
from tidegate.controller.state.commands import Commands
from tidegate.controller.state.event_file import EventFile
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.lessons import Lessons
from tidegate.controller.state.profiles import Profiles
from tidegate.controller.state.snapshot import Snapshot
from tidegate.controller.tuning.pins import Pins
from tidegate.controller.tuning.service import TuningService
from tidegate.workers.agent.children import stop_signals


def serve(
    resolved: ResolvedConfig,
    family: Family,
    facts: Mapping[str, Any],
    events: EventLog,
    greet: Callable[[Snapshot], None],
) -> None:
    """Serve until a requested stop, or raise after a failure. `facts` are what earlier controllers have told."""
    config = resolved.config
    folder = resolved.state_folder
    succeeds = "name" in facts
    with _alone_in(folder) as unwritable:
        if unwritable and is_embedded() and not succeeds:  # there can be no engine to adopt
            raise unwritable
        family.tell(deployment=config.deployment_name)
        board = Board(wiring.identity_in_fleet(resolved, revision_of(resolved).shared), events)
        commands = Commands()
        pins = Pins(folder, events, strict=not succeeds)
        lessons = Lessons(folder, events)
        profiles = Profiles(folder, events)
        tuning = TuningService(wiring.tuning_settings(resolved), board, pins, profiles)
        model = facts.get("model") or _fetch_model(resolved, board)
        family.tell(model=model)
        roster = Roster()
        recorder = Recorder(board, commands, folder, roster)
        commands.report = recorder.report
        _catch_signals(commands)
        with (
            admin_server(config.admin.listen, resolved.credentials, board, commands, tuning, roster),
            metrics_server(config.metrics.listen, board, roster),
        ):
            try:
                if not unwritable:
                    events.store_with(EventFile(folder).append)
                last_folders.remember(config.admin.listen, folder)
                board.begin_phase("ray")
                board.enter("starting", "starting Ray" if is_embedded() else "connecting to Ray")
                from tidegate.controller.processes.takeover import keep_serving  # the admin API does not wait for Ray

                with connected(_await_ray(family, facts)):
                    _catch_signals(commands)  # Ray has put in its own
                    parts = Parts(board, commands, pins, lessons, profiles, tuning, recorder.save)
                    keep_serving(resolved, model, parts, roster, family, facts, unwritable, greet)
            finally:
                commands.stopped.set()


def _await_ray(family: Family, facts: Mapping[str, Any]) -> str:
    """Return Ray's address. The agent ends this process if its own Ray does not start."""
    while "ray_address" in facts and not (family.folder / RAY_IS_UP).exists():
        time.sleep(0.02)
    return str(facts.get("ray_address") or os.environ["RAY_ADDRESS"])


def _fetch_model(resolved: ResolvedConfig, board: Board) -> str:
    config = resolved.config
    if resolved.entries or not is_embedded():  # each entry downloads for itself, and so does each node's engine
        return resolved.model.source
    board.enter("starting", f"getting {config.model}")
    return models.fetch(resolved.model, config.engine_args)


def _catch_signals(commands: Commands) -> None:
    for number in stop_signals():
        signal.signal(number, lambda *_: commands.stop.set())
    signal.signal(HURRY_SIGNAL, lambda *_: commands.hurry.set())


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[Refusal | None]:
    """Lock the folder, or two controllers of one name would overwrite each other's pins and logs.

    Yields why the folder cannot be written. That refuses a new deployment, but never the adoption of a running one.
    """
    unwritable = None
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context((folder / "controller.lock").open("a"))
        except OSError as error:
            unwritable = Refusal(f"state_dir: cannot write to {folder}: {error.strerror}")
        else:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                problem = f"another controller is running {folder.name} from {folder}; stop it, or change `name`"
                raise Refusal(problem) from None
            except OSError:  # a file system with no locks
                pass
        yield unwritable
