"""Leave the checkpoint with the agents, and take over from one. They keep it as text, and know nothing of it."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tidegate.controller.cluster.reservation import Reservation
from tidegate.controller.errors import Refusal
from tidegate.controller.state import checkpoint
from tidegate.controller.state.board import Board
from tidegate.controller.state.checkpoint import KEPT_EVENTS, PROTOCOL, Booted, Checkpoint, Seats
from tidegate.controller.state.events import Event
from tidegate.controller.state.run_folder import RunFolder
from tidegate.controller.tuning.pins import Pins
from tidegate.workers.gateway.directions import EngineKeys
from tidegate.workers.runtimes.secrecy import Secrets
from tidegate.workers.spec import DRAIN_KEY, Address, AgentHandle, EngineHandle, memo_key

CHECKPOINT_KEY = "checkpoint"  # a controller of any other protocol reads only `protocol` in it, and refuses
BOOT_KEY = "boot"


@dataclass(frozen=True)
class LaunchSettings:
    """What must be the same for a controller to adopt an engine."""

    values: Mapping[str, str]
    secrets: Secrets  # among those, which the workers have anyway


class Handover:
    def __init__(
        self, settings: LaunchSettings, reservation: Reservation, run: RunFolder, board: Board, pins: Pins
    ) -> None:
        self.settings = settings
        self._reservation = reservation
        self._run = run
        self._board = board
        self._pins = pins
        self.engine_listen: Address | None = None
        self.engine_key: str | None = None  # of a replica whose port is not the gateway's neighbour
        self.client_keys: EngineKeys | None = None  # under `models`, once its first worker has told them
        self.others: tuple[int, ...] = ()  # in the first replica's: the numbers of the others
        self.leftovers: Mapping[int, tuple[AgentHandle, ...]] = {}  # and the strays of ended ones
        self.seats = Seats()
        self.engines: tuple[tuple[str, EngineHandle], ...] = ()  # not known to be gone, with their nodes
        self._file = memo_key(board.snapshot.identity.replica, CHECKPOINT_KEY)
        self._version = 0
        self._saved: Checkpoint | None = None
        self._saving = threading.Lock()

    def save(self, even_if_unchanged: bool = False) -> None:
        """Send the checkpoint to the agents, without waiting for them. Any thread may call this."""
        with self._saving:
            events: tuple[Event, ...] = tuple(self._board.events.all()[-KEPT_EVENTS:])
            history = self._board.snapshot.history
            placed = self._reservation.placed
            current = Checkpoint(
                history,
                self.engines,
                self._pins.values,
                events,
                self.engine_listen,
                placed,
                self.engine_key,
                self.others,
                self.leftovers,
                self.seats,
                self.client_keys,
            )
            if current == self._saved and not even_if_unchanged:
                return
            self._version += 1
            self._saved = current
            memo = {
                "protocol": PROTOCOL,
                "settings": dict(self.settings.values),
                "secrets": sorted(self.settings.secrets.values),
                "checkpoint": checkpoint.dumps(current),
                "on_trial": current.history.on_trial,
            }
            self._reservation.remember(CHECKPOINT_KEY, self._version, memo)
            self._reservation.remember(DRAIN_KEY, self._version, self._board.snapshot.identity.drain_s)
            self._run.write(self._file, (self._version, memo))  # for when the agents are lost with the controller

    def save_boot(self, generation: int, booted: Booted) -> None:
        """Send the record of the boot to the first agent alone, since it is large and of no use once any is lost."""
        self._reservation.remember_in_first(BOOT_KEY, generation, checkpoint.dumps(booted))

    def forget(self) -> None:
        """Take note that the replica is gone, so that no later one of its number goes on from its checkpoint."""
        self._run.remove(self._file)

    def restore(self, on_silence: Callable[[], None] | None) -> bool:
        """Go on from the checkpoint, or return false if there is none. Refuse that of another config or protocol.

        Without `on_silence`, agents that do not answer are not waited for.
        """
        while True:
            memos, silent = self._reservation.recall(CHECKPOINT_KEY)
            if memos or not silent or on_silence is None:  # the file alone may be out of date, if its disk has failed
                break
            on_silence()
        if from_file := self._run.read(self._file):
            memos = [*memos, from_file]
        if not memos:
            return False
        self._version, memo = max(memos, key=lambda saved: saved[0])
        is_outdated = self._require_ours(memo)
        restored = self._open(Checkpoint, memo["checkpoint"])
        self.engines = restored.engines
        self.engine_listen = restored.engine_listen
        self.engine_key = restored.engine_key
        self.client_keys = restored.client_keys
        self.others = restored.others
        self.leftovers = restored.leftovers
        self.seats = restored.seats
        self._reservation.resume(restored.placed)
        self._pins.restore(restored.pins)
        self._board.post(history=replace(restored.history, on_trial=True) if is_outdated else restored.history)
        self._board.events.restore(restored.events)
        return True

    def restore_boot(self, generation: int) -> Booted | None:
        memos, _ = self._reservation.recall(BOOT_KEY)
        return next((self._open(Booted, text) for version, text in memos if version == generation), None)

    def _open(self, kind: type[checkpoint.Record], text: str) -> checkpoint.Record:
        try:
            return checkpoint.loads(kind, text)
        except ValueError as error:
            raise self._refusal(f"what its last controller left cannot be read: {str(error).splitlines()[0]}") from None

    def _require_ours(self, memo: dict[str, Any]) -> bool:
        """Return whether an unfinished apply has left this replica with another config than the first one's."""
        if memo["protocol"] != PROTOCOL:
            raise self._refusal(
                f"its workers speak protocol {memo['protocol']}, and this release speaks {PROTOCOL}",
                "to upgrade, stop it and serve again; its pins and boot reports carry over",
            )
        hidden = Secrets(memo["secrets"]) | self.settings.secrets
        problems = list(differences(memo["settings"], self.settings.values, hidden))
        if self._board.snapshot.identity.replica:
            return bool(problems)
        if problems and not memo["on_trial"]:  # then no engine serves, and either config may be the next one's
            raise self._refusal(*problems)
        return False

    def _refusal(self, *problems: str) -> Refusal:
        name = self._board.snapshot.identity.name
        return Refusal(
            f"{name} is running on this cluster, and cannot be taken over:",
            *(f"  {problem}" for problem in problems),
            f"It is left as it is. `tidegate stop --name {name}` ends it",
        )


def differences(running: Mapping[str, str], asked: Mapping[str, str], secrets: Secrets) -> Iterator[str]:
    """Describe each difference between two sets of launch settings."""
    for key in sorted({*running, *asked}):
        if running.get(key) != asked.get(key):
            old, new = (secrets.scrub(settings.get(key, "not set")) for settings in (running, asked))
            if old == new:
                yield f"{key}: a secret in it has changed"
            else:
                yield f"{key}: {old} is running, and {new} is asked for"
