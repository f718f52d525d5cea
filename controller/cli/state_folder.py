"""What `events`, `logs` and `report` find in a state folder when no controller answers."""

import contextlib
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tidegate.controller import storage
from tidegate.controller.admin import report
from tidegate.controller.admin.client import NobodyListens
from tidegate.controller.config.entries import folder_of_name
from tidegate.controller.config.units import parse_address
from tidegate.controller.errors import Refusal
from tidegate.controller.state import event_file, last_folders, post_mortem
from tidegate.controller.state.post_mortem import NodeLog, PostMortem
from tidegate.workers.engines import ENGINES
from tidegate.workers.runtimes import worker_log
from tidegate.workers.spec import LogPage

READ_BYTES = 8 << 20  # of the end of a log file
REPORTED_LINES = 2000


def require(folder: Path) -> Path:
    names = (storage.EVENTS, storage.POST_MORTEM, "engine-*.log")
    if not any(path for name in names for path in folder.glob(name)):
        raise Refusal(f"--state: {folder} has no events and no logs; give the folder of one deployment, STATE_DIR/NAME")
    return folder


def last_at(admin: str, error: NobodyListens) -> Path:
    """Return the folder of the deployment that last listened there, and say so. Raise the error if there is none."""
    if (folder := last_folders.find(parse_address(admin))) is None:
        raise NobodyListens(f"{error}. For a deployment that has ended, pass --state") from None
    print(f"No controller answers at {admin}. This is what the last one has left in {folder}.", file=sys.stderr)
    return folder


def part_of(folder: Path, model: str, replica: int | None) -> Path:
    if model and not (folder / folder_of_name(model)).is_dir():
        raise Refusal(f"{folder} has nothing of a model {model}")
    return storage.replica_folder(folder / folder_of_name(model) if model else folder, replica)


def engines_part_of(folder: Path, model: str, replica: int | None) -> Path:
    """Return a folder with an engine's logs, which under `models` the deployment's own is not."""
    saved = None if model else post_mortem.load(folder)
    if saved and (names := [entry["name"] for entry in saved.report.get("models", ())]):
        if len(names) > 1:
            raise Refusal(f"this is for one model; name one with --model: {', '.join(names)}")
        model = names[0]
    return part_of(folder, model, replica)


def logs(folder: Path, lines: int, rank: int | None) -> list[NodeLog]:
    saved, files = post_mortem.load(folder), _later_files(folder)
    if saved is None:
        if rank is not None:
            raise Refusal(f"{folder} does not say where rank {rank} ran; leave --rank out")
        return [NodeLog(path.name, (), LogPage("", 0, _tail(path)[-lines:])) for path in files.values()]
    nodes = [
        replace(node, page=LogPage("", 0, _tail(files[index]))) if index in files else node
        for index, node in enumerate(saved.logs)
    ]
    return select(replace(saved, logs=tuple(nodes)), lines, rank, ())


def select(saved: PostMortem, lines: int, rank: int | None, after: Sequence[str]) -> list[NodeLog]:
    """Choose among the saved lines as the workers do among theirs."""
    if rank is not None and rank >= saved.layout.world_size:
        raise Refusal(f"there is no rank {rank}; allowed: 0 to {saved.layout.world_size - 1}")

    def is_wanted(line: str) -> bool:
        return rank is None or ENGINES[saved.engine].rank_of(line, saved.layout) in (None, rank)

    return [
        replace(node, page=node.page and worker_log.select(node.page, lines, after, is_wanted))
        for node in saved.logs
        if rank is None or rank in node.ranks
    ]


def report_of(folder: Path) -> bytes:
    saved = post_mortem.load(folder)
    events = [event for event in event_file.read(folder) if saved is None or event.time > saved.time]
    later_logs = {path.name: _tail(path)[-REPORTED_LINES:] for path in _later_files(folder).values()}
    return report.encode(report.with_aftermath(saved.report if saved else report.empty(), events, later_logs))


def _later_files(folder: Path) -> dict[int, Path]:
    """Return, by worker, the logs that went on after the last post-mortem, as they do before a power cut."""
    saved = post_mortem.load(folder)
    if saved and saved.is_final:
        return {}
    numbered = {path.stem.removeprefix("engine-"): path for path in folder.glob("engine-*.log")}
    paths = sorted((int(number), path) for number, path in numbered.items() if number.isdecimal())
    return {index: path for index, path in paths if saved is None or path.stat().st_mtime > saved.time}


def _tail(path: Path) -> tuple[str, ...]:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.seek(max(0, file.seek(0, os.SEEK_END) - READ_BYTES)):
            file.readline()  # the rest of a line
        return tuple(filter(None, file.read().decode(errors="replace").split("\n")))
    return ()
