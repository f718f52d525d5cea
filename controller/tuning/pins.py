"""The operator's pins, in a stored format."""

import contextlib
import json
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import StrictFloat, StrictInt, ValidationError

from tidegate.controller import storage
from tidegate.controller.budget.stored import Stored
from tidegate.controller.errors import Refusal
from tidegate.controller.state.events import EventLog

FORMAT = "tidegate-pins"
VERSION = 1
MAX_BYTES = 1 << 16

Value = TypeVar("Value")
Values = Mapping[str, float | None]


class StoredPins(Stored):
    format: str = FORMAT
    version: int = VERSION
    pins: dict[str, StrictInt | StrictFloat]


class Pins:
    """None is a knob set to `auto`. That hides a pin from `env` or `memory.kv` until the deployment stops."""

    def __init__(self, folder: Path | None = None, events: EventLog | None = None, strict: bool = True) -> None:
        """Unless `strict`, a file that cannot be read counts as empty, since a checkpoint will have the pins."""
        self._path, self._events = folder and folder / "pins.json", events
        self._changing = threading.Lock()
        self.values: Values = {}  # replaced as a whole
        self.on_change: Callable[[], None] = lambda: None
        with contextlib.suppress(*() if strict else (Refusal,)):
            self.values = load(self._path) if self._path else {}

    def restore(self, values: Values) -> None:
        self.values = values

    def update(self, pin: Mapping[str, float], unpin: Iterable[str]) -> tuple[str, ...]:
        """Change the pins, and return a warning if they are not saved."""
        return self._change(lambda values: {**values, **pin, **dict.fromkeys(unpin)})

    def revert(self, names: Collection[str], earlier: Values) -> None:
        if names:
            self._change(lambda values: reverted(values, names, earlier))

    def _change(self, changed: Callable[[Values], Values]) -> tuple[str, ...]:
        warnings: tuple[str, ...] = ()
        with self._changing:
            self.values = changed(self.values)
            kept = {name: value for name, value in self.values.items() if value is not None}
            try:
                if self._path:
                    storage.save_json(self._path, StoredPins(pins=kept).as_json())
            except OSError as error:
                effect = "so this change will not outlast a restart of `tidegate serve`"
                warnings = (f"the pins are not saved in {self._path} ({error.strerror}), {effect}",)
        if warnings and self._events:
            self._events.add("warning", *warnings)
        self.on_change()
        return warnings


def reverted(values: Mapping[str, Value], names: Collection[str], earlier: Mapping[str, Value]) -> dict[str, Value]:
    """These knobs get the values that they had, or none."""
    restored = {name: earlier[name] for name in names if name in earlier}
    return {name: value for name, value in values.items() if name not in names} | restored


def load(path: Path) -> dict[str, float]:
    way_out = "mend it, or move it away to start with no pins"
    try:
        with path.open("rb") as file:
            plain = json.loads(file.read(MAX_BYTES))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise Refusal(f"{path}: {error}; {way_out}") from error
    if not isinstance(plain, dict) or plain.get("format") != FORMAT:
        raise Refusal(f"{path}: not a file of pins; {way_out}")
    if plain.get("version") != VERSION:
        raise Refusal(f"{path}: this Tidegate reads pins of version {VERSION}, not {plain.get('version')}")
    try:
        return StoredPins.model_validate(plain).pins
    except ValidationError:
        raise Refusal(f"{path}: `pins` must map knobs to numbers; {way_out}") from None
