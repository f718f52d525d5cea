"""The private folder of one `tidegate serve`. Whatever is in it can be done without, so its disk may fail."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tidegate.controller import storage


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def write(self, key: str, plain: object) -> None:
        try:
            storage.save_json(self.path / f"{key}.json", plain)
        except OSError:
            self.remove(key)  # what is out of date must not pass for the latest

    def remove(self, key: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / f"{key}.json").unlink()

    def read(self, key: str) -> Any:
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self.path / f"{key}.json").read_bytes())
        return None
