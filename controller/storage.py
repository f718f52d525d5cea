"""Files that Tidegate keeps for itself, as JSON."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from boltons.fileutils import atomic_save

if TYPE_CHECKING:
    from pydantic import ValidationError


def save_json(path: Path, plain: object) -> None:
    """Whole or not at all, also after a power cut."""
    with atomic_save(str(path), overwrite_part=True) as file:
        assert file is not None
        file.write(json.dumps(plain, indent=1).encode() + b"\n")


def first_problem(error: "ValidationError") -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
