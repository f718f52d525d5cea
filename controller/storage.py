"""Files that Tidegate keeps for itself, as JSON."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from boltons.fileutils import atomic_save

if TYPE_CHECKING:
    from pydantic import ValidationError

EVENTS, POST_MORTEM = "events.jsonl", "post-mortem.json"  # in a state folder


def replica_folder(folder: Path, replica: int | None) -> Path:
    """Return a replica's part of a deployment's folder. The first replica has the folder itself."""
    return folder / f"replica-{replica}" if replica else folder


def save_json(path: Path, plain: object) -> None:
    """Whole or not at all, also after a power cut."""
    with atomic_save(str(path), overwrite_part=True) as file:
        assert file is not None
        file.write(json.dumps(plain, indent=1).encode() + b"\n")


def save_private(path: Path, content: bytes) -> None:
    """Save a file that only its owner may read, whole or not at all."""
    with atomic_save(str(path), overwrite_part=True, file_perms=0o600) as file:
        assert file is not None
        file.write(content)


def first_problem(error: "ValidationError") -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
