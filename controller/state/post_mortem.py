"""What a controller saves in its state folder, so that `logs` and `report` work once it is gone."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tidegate.controller import storage
from tidegate.controller.errors import Refusal
from tidegate.workers.spec import Layout, LogPage

_HEADER = {"format": "tidegate-post-mortem", "version": 1}


@dataclass(frozen=True)
class NodeLog:
    node: str
    ranks: tuple[int, ...]
    page: LogPage | None  # None if its worker does not answer


@dataclass(frozen=True)
class PostMortem:
    time: float
    is_final: bool  # or else the deployment went on after this
    engine: str
    layout: Layout
    logs: tuple[NodeLog, ...]  # by worker; these may quote clients
    report: dict[str, Any]


def save(folder: Path, post_mortem: PostMortem) -> None:
    storage.save_private(folder / storage.POST_MORTEM, json.dumps(_HEADER | dataclasses.asdict(post_mortem)).encode())


def load(folder: Path) -> PostMortem | None:
    path = folder / storage.POST_MORTEM
    try:
        plain = json.loads(path.read_bytes())
        if not isinstance(plain, dict) or not _HEADER.items() <= plain.items():
            raise ValueError(f"it is not a post-mortem of version {_HEADER['version']}")
        return TypeAdapter(PostMortem).validate_python(plain)
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise Refusal(f"{path}: {storage.first_problem(error)}") from None
    except (OSError, ValueError) as error:
        raise Refusal(f"{path}: {error}") from None
