"""Gather a report from the board and the workers, for the admin API and for the state folder."""

import contextlib
import json
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tidegate.controller import storage
from tidegate.controller.admin import report
from tidegate.controller.config.entries import base_of_name, folder_of_name
from tidegate.controller.errors import Refusal
from tidegate.controller.fleet.roster import Roster
from tidegate.controller.state import post_mortem
from tidegate.controller.state.board import Board
from tidegate.controller.state.commands import Commands
from tidegate.controller.state.post_mortem import NodeLog, PostMortem
from tidegate.workers.spec import NodeRecord


class Recorder:
    def __init__(self, board: Board, commands: Commands, folder: Path, roster: Roster | None = None) -> None:
        """Under `models`, the deployment's own report has those of the `roster` in it."""
        self._roster = roster
        self._board, self._commands, self._folder = board, commands, folder
        self._nodes: dict[int, tuple[str, NodeRecord]] = {}  # by worker, with its address; the last that each gave
        self._lock = threading.Lock()
        self._is_unsaved = False

    def report(self) -> bytes:
        return report.encode(self._gather("").report)

    def save(self, error: str = "") -> None:
        """`error` is what has ended the deployment. A failure to save is only warned of."""
        try:
            post_mortem.save(self._folder, self._gather(error))
            self._is_unsaved = False
        except Exception as failure:  # a record is no reason to give up the supervision
            with contextlib.suppress(OSError, Refusal):  # what an earlier deployment has left must not pass for ours
                if (earlier := post_mortem.load(self._folder)) and earlier.is_final:
                    (self._folder / storage.POST_MORTEM).unlink()
            if not self._is_unsaved:
                self._board.events.add("warning", f"`logs` and `report` will not outlast this controller: {failure!r}")
            self._is_unsaved = True

    def _gather(self, error: str) -> PostMortem:
        workers, now, events = self._commands.workers, self._board.snapshot, self._board.events
        layout = now.identity.layout
        answers = workers.records() if workers else {}
        with self._lock:
            self._nodes = {index: node for index, node in (self._nodes | answers).items() if index < layout.nodes}
            nodes = self._nodes
        logs = []
        for index in range(layout.nodes):
            address, record = nodes.get(index, (f"worker {index}", None))
            logs.append(NodeLog(address, tuple(layout.ranks_of(index)), record.log if record else None))
        records = {index: record for index, (_, record) in nodes.items()}
        content = report.build(now, events.all(), records, error, events.scrub)
        if now.identity.models and self._roster:
            content["models"] = self._reports_of_models(self._roster, now.identity.models)
        is_final = now.state in ("stopping", "failed")
        return PostMortem(time.time(), is_final, now.identity.engine, layout, tuple(logs), content)

    def _reports_of_models(self, roster: Roster, names: Sequence[str]) -> list[dict[str, Any]]:
        """A model that has ended has left its own in its folder."""
        reports = []
        for name in names:
            parts = roster.others.get(base_of_name(name))
            if parts and parts.commands.report and not parts.commands.stop.is_set():
                reports.append({"name": name, **json.loads(parts.commands.report())})
                continue
            saved = None
            with contextlib.suppress(OSError, Refusal):
                saved = post_mortem.load(self._folder / folder_of_name(name))
            reports.append({"name": name, **(saved.report if saved else {})})
        return reports
