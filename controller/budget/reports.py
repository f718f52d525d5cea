"""Boot reports: what a boot measured and decided, in a stored format."""

import contextlib
import dataclasses
import datetime
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tidegate.adapters.protocol.messages import Offer, Probed
from tidegate.controller import storage
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.budget.offers import profile_of
from tidegate.controller.errors import Refusal

FORMAT = "tidegate-boot-report"
VERSION = 3  # each only adds fields to the last, and their defaults say what a boot of that version did
MAX_BYTES = 256 << 20
KEPT_REPORTS = 50
MAX_NUMBER, MAX_TOKENS = 1 << 56, 1 << 31
_PATTERN, _OWN_PATTERN = "boot-*.json", f"boot-{'[0-9]' * 8}-{'[0-9]' * 6}-{'[0-9]' * 6}.json"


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
    """The oldest make way for it. One that the operator has renamed stays."""
    path = folder / f"boot-{datetime.datetime.fromisoformat(report.time):%Y%m%d-%H%M%S-%f}.json"
    folder.mkdir(parents=True, exist_ok=True)
    storage.save_json(path, {"format": FORMAT, "version": VERSION, **storage.with_stored_keys(report)})
    for old in sorted(set(folder.glob(_OWN_PATTERN)) - {path}, reverse=True)[KEPT_REPORTS - 1 :]:
        with contextlib.suppress(OSError):
            old.unlink()
    return path


def load(path: Path) -> Report:
    """Of a folder, the newest report."""
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        if not (found := sorted(path.glob(_PATTERN))):
            raise Refusal(f"{path}: there is no boot report in this folder")
        path = found[-1]
    try:
        with path.open("rb") as file:
            plain = json.loads(
                file.read(MAX_BYTES), object_hook=storage.with_field_names, parse_constant=_refuse_constant
            )
    except OSError as error:
        raise Refusal(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path}: not a boot report: {error}") from error
    if not isinstance(plain, dict) or plain.get("format") != FORMAT:
        raise Refusal(f"{path}: not a boot report; `tidegate budget` shows where the running deployment's is")
    if plain.get("version") not in range(1, VERSION + 1):
        raise Refusal(f"{path}: this Tidegate reads reports up to version {VERSION}, not {plain.get('version')}")
    try:
        report = TypeAdapter(Report).validate_python(plain)
    except ValidationError as error:
        raise Refusal(f"{path}: damaged at {storage.first_problem(error)}") from None
    if problem := next(_out_of_range(storage.with_stored_keys(report), ""), None):
        raise Refusal(f"{path}: damaged at {problem}")
    if not _is_sound(report):
        raise Refusal(f"{path}: damaged: it has no ranks, or a size that is not positive")
    try:
        profile_of(dict(enumerate(report.offers)))
    except (LookupError, ValueError, ArithmeticError) as error:
        raise Refusal(f"{path}: damaged: its probed steps contradict each other") from error
    return report


def is_usable(probed: Probed) -> bool:
    """Tell whether steps can be looked up in a profile that has come from a file."""
    steps = (*probed.measured, *probed.served, *probed.too_large)
    has_a_chunk = any(step.shape.is_plain and not step.error for step in probed.measured)
    has_sizes = all(min(step.shape.chunk_tokens or step.shape.decodes, step.shape.requests) > 0 for step in steps)
    in_range = next(_out_of_range(dataclasses.asdict(probed), ""), None) is None
    return has_a_chunk and has_sizes and in_range and probed.max_requests > 0


def _refuse_constant(word: str) -> None:
    raise ValueError(f"it holds {word}")


def _out_of_range(plain: object, place: str, key: str = "") -> Iterator[str]:
    if isinstance(plain, dict):
        for name, inner in plain.items():
            yield from _out_of_range(inner, f"{place}.{name}".removeprefix("."), name)
    elif isinstance(plain, tuple):
        for index, inner in enumerate(plain):
            yield from _out_of_range(inner, f"{place}.{index}", key)
    elif isinstance(plain, int | float):
        most = MAX_TOKENS if key.endswith(("chunk_tokens", "context_tokens", "requests")) else MAX_NUMBER
        if not (-most if "bytes" in key else 0) <= plain <= most:  # a size in bytes may be a difference
            yield f"{place}: {plain} is out of range"


def _is_sound(report: Report) -> bool:
    sizes: list[float] = [len(report.offers), report.model_context_tokens, report.request.max_chunk_tokens]
    for offer in report.offers:
        sizes += [int(offer.kv.bytes_per_token), offer.kv.page_tokens, offer.model_context_tokens]
        sizes.append(offer.probed is None or is_usable(offer.probed))
        if states := offer.kv.states:
            sizes += [states.slot_bytes, states.slots_per_request, states.requests]
    return all(size > 0 for size in sizes)
