"""The stored form of a boot report, and of the parts that profiles and lessons share with it.

These types alone decide what a file holds. They are filled from the ranks' messages by field name, so a message can get
a field without a change here. A new field here needs a default that says what older files meant, and a new version.
"""

import functools
from collections.abc import Hashable
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, field_validator, model_validator

Bytes = Annotated[int, Field(ge=-(1 << 56), le=1 << 56)]  # a size may be a difference
PositiveBytes = Annotated[int, Field(gt=0, le=1 << 56)]
CacheTokens = Annotated[int, Field(ge=0, le=1 << 56)]
Count = Annotated[int, Field(ge=0, le=1 << 31)]  # of a step's or a request's tokens, or of requests
PositiveCount = Annotated[int, Field(gt=0, le=1 << 31)]
Amount = Annotated[float, Field(ge=0, le=1 << 56)]

Value = TypeVar("Value")

_adapter = functools.cache(TypeAdapter[Any])


class Stored(BaseModel):
    """A part of a file. A field has an alias where its key in the file is older than its name."""

    model_config = ConfigDict(frozen=True, from_attributes=True, populate_by_name=True, allow_inf_nan=False)

    def restore(self, kind: type[Value]) -> Value:
        """Return the dataclass that has the same fields."""
        value: Value = _adapter(cast(Hashable, kind)).validate_python(self.model_dump())
        return value

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)


class StoredShape(Stored):
    chunk_tokens: Count
    prefix_tokens: CacheTokens
    requests: PositiveCount = 1
    workspace_percent: Count = 0
    logits_bytes: Bytes = 0  # early probes also ran a step with a smaller logits budget
    decodes: Count = 0
    logprobs: bool = False
    images: bool = False

    @property
    def is_plain_chunk(self) -> bool:
        has_extras = self.workspace_percent or self.decodes or self.logprobs or self.images
        return self.requests == 1 and not has_extras


class StoredStep(Stored):
    shape: StoredShape = Field(alias="rung")
    live_bytes: Bytes
    reserved_bytes: Bytes
    seconds: Amount
    error: str = ""


class StoredProbe(Stored):
    measured: tuple[StoredStep, ...]
    max_requests: PositiveCount
    seconds: Amount
    first_step_seconds: Amount = 0
    served: tuple[StoredStep, ...] = ()
    too_large: tuple[StoredStep, ...] = ()
    decode_tokens: Count = 0
    step_tokens: Count = 0
    expandable: bool = False
    backend_bytes: Bytes = 0

    @field_validator("measured")
    @classmethod
    def _with_the_logits_budget_in_force(cls, steps: tuple[StoredStep, ...]) -> tuple[StoredStep, ...]:
        return tuple(step for step in steps if not step.shape.logits_bytes)

    @model_validator(mode="after")
    def _allows_look_ups(self) -> Self:
        shapes = [step.shape for step in (*self.measured, *self.served, *self.too_large)]
        if not all(shape.chunk_tokens or shape.decodes for shape in shapes):
            raise ValueError("a step has no tokens")
        if not any(step.shape.is_plain_chunk and not step.error for step in self.measured):
            raise ValueError("no chunk of a single prompt was measured")
        return self


class StoredReading(Stored):
    source: str
    pool: str
    total_bytes: Bytes
    available_bytes: Bytes
    reserved_bytes: Bytes
    allocated_bytes: Bytes
    limit_bytes: Bytes | None = None
    free_bytes: Bytes | None = None
    host_available_bytes: Bytes | None = None


class StoredStateCost(Stored):
    slot_bytes: PositiveBytes
    slots_per_request: PositiveCount
    request_bytes: Bytes
    requests: PositiveCount
    kv_ratio: Amount


class StoredKvCost(Stored):
    bytes_per_token: Annotated[Amount, Field(ge=1)]
    fixed_bytes: Bytes
    page_tokens: PositiveCount
    spare_tokens: Count = 0
    bytes_per_context_token: Amount = 0
    splits_pages: bool = False
    states: StoredStateCost | None = None
    block_bytes: Bytes = 0
    fixed_blocks: Amount = 0


class StoredFractionRule(Stored):
    whole_bytes: Bytes
    charged_bytes: Bytes


class StoredEngineFigures(Stored):
    peak_bytes: Bytes = 0
    graphs_bytes: Bytes = 0
    margin_fraction: Amount = 0
    most_kv_tokens: CacheTokens | None = None
    min_chunk_tokens: Count = 1
    native: tuple[str, ...] = ()
    whole_tokens: Count = 0
    max_requests: Count = 0
    skips_sizes: bool = False
    rehearses: bool = False


class StoredOffer(Stored):
    reading: StoredReading
    weights_bytes: Bytes
    kv: StoredKvCost
    model_context_tokens: PositiveCount
    probed: StoredProbe | None = None
    engine: StoredEngineFigures = StoredEngineFigures()
    provisional: bool = False
    warmed_up: bool = False
    fraction_rule: StoredFractionRule | None = None


class StoredKvPin(Stored):
    bytes: Bytes | None = None
    tokens: CacheTokens | None = None


class StoredRequest(Stored):
    floor_bytes: Bytes
    kv: StoredKvPin | None = None
    context_tokens: Count | None = None
    max_chunk_tokens: PositiveCount = 2048
    min_chunk_tokens: Count | None = None
    on_cpu: bool = False
    fraction: Amount | None = None
    added_margin_bytes: Bytes = Field(default=0, alias="warm_up_bytes")


class StoredOutcome(Stored):
    kv_tokens: CacheTokens
    context_tokens: Count
    chunk_tokens: Count
    min_chunk_tokens: Count
    late_bytes: tuple[Bytes, ...]


class StoredReport(Stored):
    """Each version only adds fields to the last."""

    format: Literal["tidegate-boot-report"] = "tidegate-boot-report"
    version: Literal[1, 2, 3] = 3
    time: str
    name: str
    engine: str
    engine_version: str
    model: str
    model_context_tokens: PositiveCount
    fingerprint: str
    request: StoredRequest = Field(alias="wishes")
    offers: Annotated[tuple[StoredOffer, ...], Field(min_length=1)]
    outcome: StoredOutcome | None = None
    refusal: str | None = None
    stated_requests: Count = 0
