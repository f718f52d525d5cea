"""Boot reports: what a boot measured and decided, in a stored format."""

import dataclasses
import datetime
import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tidegate.adapters.messages import Offer
from tidegate.controller.budget.fitting import Wishes
from tidegate.controller.documents import decode_text
from tidegate.controller.errors import Refusal

FORMAT = "tidegate-boot-report"
VERSION = 2  # it only adds fields to version 1, and their defaults say what a boot of that version did
MAX_BYTES = 256 << 20
_PATTERN = "boot-*.json"


@dataclass(frozen=True)
class Outcome:
    kv_tokens: int
    context_tokens: int
    chunk_tokens: int
    min_chunk_tokens: int
    late_bytes: tuple[int, ...]  # by rank


@dataclass(frozen=True)
class Report:
    time: str
    name: str
    engine: str
    engine_version: str
    model: str
    model_context_tokens: int  # an offer has only the length that the engine was launched with
    fingerprint: str  # of the launch settings that bear on memory
    wishes: Wishes
    offers: tuple[Offer, ...]  # by rank
    outcome: Outcome | None = None  # None if the boot ended before the KV cache was allocated
    refusal: str | None = None

    @property
    def late_bytes(self) -> dict[int, int]:
        return dict(enumerate(self.outcome.late_bytes)) if self.outcome else {}


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def save(report: Report, folder: Path) -> Path:
    path = folder / f"boot-{datetime.datetime.fromisoformat(report.time):%Y%m%d-%H%M%S-%f}.json"
    folder.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({"format": FORMAT, "version": VERSION, **dataclasses.asdict(report)}, indent=1) + "\n")
    return draft.replace(path)


def load(path: Path) -> Report:
    """Of a folder, the newest report."""
    if path.is_dir():
        if not (found := sorted(path.glob(_PATTERN))):
            raise Refusal(f"{path}: there is no boot report in this folder")
        path = found[-1]
    try:
        with path.open("rb") as file:
            plain = json.loads(decode_text(file.read(MAX_BYTES)), parse_constant=_refuse_constant)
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
        first = error.errors()[0]
        raise Refusal(f"{path}: damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if not _is_sound(report):
        raise Refusal(f"{path}: damaged: it has no ranks, or a size that is not positive")
    return report


def last_late_bytes(folder: Path, fingerprint: str) -> dict[int, int]:
    """From the newest boot with the same launch settings that got as far as warm-up."""
    for path in sorted(folder.glob(_PATTERN), reverse=True)[:50]:
        try:
            report = load(path)
        except Refusal:
            continue
        if report.fingerprint == fingerprint and report.outcome:
            return report.late_bytes
    return {}


def _refuse_constant(word: str) -> None:
    raise ValueError(f"it holds {word}")


def _is_sound(report: Report) -> bool:
    sizes: list[float] = [len(report.offers), report.model_context_tokens, report.wishes.max_chunk_tokens]
    for offer in report.offers:
        sizes += [offer.kv.bytes_per_token, offer.kv.page_tokens, offer.model_context_tokens]
        if offer.probed:
            sizes.append(sum(m.rung.is_plain and not m.error for m in offer.probed.measured))
            steps = (*offer.probed.measured, *offer.probed.served)
            sizes += [
                offer.probed.max_requests,
                *(min(m.rung.chunk_tokens or m.rung.decodes, m.rung.requests) for m in steps),
            ]
        if states := offer.kv.states:
            sizes += [states.slot_bytes, states.slots_per_request, states.requests]
    return all(size > 0 for size in sizes)
