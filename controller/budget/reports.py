"""Boot reports: what a boot measured and decided. `stored` has their format."""

import contextlib
import datetime
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from tidegate.adapters.protocol.messages import Offer
from tidegate.controller import storage
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.budget.offers import profile_of
from tidegate.controller.budget.stored import StoredReport
from tidegate.controller.errors import Refusal

FORMAT: str = StoredReport.model_fields["format"].default
VERSION: int = StoredReport.model_fields["version"].default
MAX_BYTES = 256 << 20
KEPT_REPORTS = 50
_PATTERN = "boot-*.json"
_NAME_AS_SAVED = re.compile(r"boot-\d{8}-\d{6}-\d{6}\.json")


@dataclass(frozen=True)
class Outcome:
    kv_tokens: int
    context_tokens: int
    chunk_tokens: int
    min_chunk_tokens: int
    late_bytes: tuple[int, ...]  # by rank: what warm-up took beyond the engine's estimate


@dataclass(frozen=True)
class Report:
    time: str
    name: str
    engine: str
    engine_version: str
    model: str
    model_context_tokens: int  # an offer has only the length that the engine was launched with
    fingerprint: str  # of its profile
    request: BudgetRequest
    offers: tuple[Offer, ...]  # by rank
    outcome: Outcome | None = None  # None if the boot ended before the KV cache was allocated
    refusal: str | None = None
    stated_requests: int = 0  # the most that the operator lets run at once

    @property
    def unified_bytes(self) -> int:
        """The largest memory that a rank's GPU shares with its host, which an `auto` floor goes by."""
        readings = (offer.reading for offer in self.offers)
        return max((reading.total_bytes for reading in readings if reading.free_bytes is not None), default=0)

    @property
    def late_bytes(self) -> dict[int, int]:
        return dict(enumerate(self.outcome.late_bytes)) if self.outcome else {}


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def save(report: Report, folder: Path) -> Path:
    """Save it, and delete the oldest reports that were not renamed. Raise `ValueError` for a wrong figure."""
    stored = StoredReport.model_validate(report)
    path = folder / f"boot-{datetime.datetime.fromisoformat(report.time):%Y%m%d-%H%M%S-%f}.json"
    folder.mkdir(parents=True, exist_ok=True)
    storage.save_json(path, stored.as_json())
    others = sorted((other for other in folder.glob(_PATTERN) if other != path), reverse=True)
    for old in [other for other in others if _NAME_AS_SAVED.fullmatch(other.name)][KEPT_REPORTS - 1 :]:
        with contextlib.suppress(OSError):
            old.unlink()
    return path


def load(path: Path) -> Report:
    """Read a report, or the newest one in a folder."""
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        if not (paths := sorted(path.glob(_PATTERN))):
            raise Refusal(f"{path}: there is no boot report in this folder")
        path = paths[-1]
    try:
        with path.open("rb") as file:
            plain = json.loads(file.read(MAX_BYTES))
    except OSError as error:
        raise Refusal(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path}: not a boot report: {error}") from error
    if not isinstance(plain, dict) or plain.get("format") != FORMAT:
        raise Refusal(f"{path}: not a boot report; `tidegate budget` shows where the running deployment's is")
    if plain.get("version") not in range(1, VERSION + 1):
        raise Refusal(f"{path}: this Tidegate reads reports up to version {VERSION}, not {plain.get('version')}")
    try:
        report = StoredReport.model_validate(plain).restore(Report)
    except ValidationError as error:
        raise Refusal(f"{path}: damaged at {storage.first_problem(error)}") from None
    try:
        profile_of(dict(enumerate(report.offers)))
    except (LookupError, ValueError, ArithmeticError) as error:
        raise Refusal(f"{path}: damaged: its probed steps contradict each other") from error
    return report
