"""The config's keys, and the values that each may have."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tidegate.adapters.protocol.levers import MODES, Lacks, Levers, grant
from tidegate.controller.config import DEFAULT_ADMIN_ADDRESS, units, values
from tidegate.controller.config.values import (
    Arguments,
    Commands,
    Count,
    EngineArguments,
    Env,
    KvPin,
    Listen,
    Seconds,
    Text,
    matching,
    one_of,
    or_auto,
)
from tidegate.workers.engines import ENGINES
from tidegate.workers.engines.flags import has_any
from tidegate.workers.gateway.directions import Bounds
from tidegate.workers.spec import DRAIN_S, Address, ContainerSpec, DiskSpec, Layout

FORMAT_VERSION = 1
MAX_REPLICAS = 256
CPU_CHUNK_TOKENS = 2048  # an engine's default is made for a GPU
PAUSE_BOUNDS_S, SHARE_BOUNDS = (0.001, 3600), (0.01, 1)
AUTO_FLOOR_BYTES = 2 * units.GIB
UNIFIED_FLOOR_PERCENT = 5


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


class Parallel(Section):
    tp: Count = 1
    dcp: Count = 1
    pp: Count = 1
    dp: Count = 1
    nodes: Count = 1
    check: bool = True


class Container(Section):
    image: Annotated[Text, matching(r"[A-Za-z0-9][^\s]*", "an image's name")]
    runtime: Annotated[str | None, or_auto(one_of("auto", "docker", "podman"))] = None
    args: Arguments = []
    setup: Commands = []


class Placement(Section):
    address: Annotated[Text, AfterValidator(units.parse_host)] | None = None
    env: Env = {}


class Adapter(Section):
    file: Text
    module: Annotated[Text, matching(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", "a module's dotted name")]


class Memory(Section):
    mode: Annotated[str, PlainValidator(one_of(*MODES))] = "auto"
    floor: Annotated[int | None, or_auto(units.parse_bytes)] = None
    limit: Annotated[int | None, or_auto(values.size_bytes)] = None
    kv: Annotated[KvPin | None, or_auto(values.kv_pin)] = None
    fraction: Annotated[float | None, or_auto(values.fraction)] = None
    probe: bool = True
    keep_weights: Annotated[bool | None, or_auto(values.switch)] = None

    def __repr_args__(self) -> Iterator[tuple[str, object]]:
        """Stored lessons go by the repr, so it must stay the same for a config that uses no newer key."""
        yield from {"mode": self.mode, "floor": self.floor_bytes(), "limit": self.limit, "kv": self.kv}.items()
        yield "probe", self.probe
        if self.fraction is not None:
            yield "fraction", self.fraction

    @model_validator(mode="after")
    def _floor_is_under_the_limit(self) -> Self:
        if problem := self.floor_problem(self.floor_bytes()):
            raise ValueError(problem)
        return self

    def floor_bytes(self, unified_bytes: int = 0) -> int:
        """Return the floor on a host whose GPU shares that much memory with it, which is 0 on any other host."""
        if self.floor is not None:
            return self.floor
        return max(AUTO_FLOOR_BYTES, unified_bytes * UNIFIED_FLOOR_PERCENT // 100)

    def floor_problem(self, floor_bytes: int) -> str | None:
        if self.limit is None or floor_bytes < self.limit:
            return None
        floor, limit = units.show_bytes(floor_bytes), units.show_bytes(self.limit)
        return f"a floor of {floor} leaves nothing of a limit of {limit}; lower memory.floor"


class Prefill(Section):
    max_chunk_tokens: Annotated[int | None, or_auto(values.chunk_tokens)] = None
    min_chunk_tokens: Annotated[int | None, or_auto(values.token_count)] = None
    max_logits_bytes: Annotated[int | None, or_auto(values.size_bytes)] = None
    # These two say nothing about memory, so they stay out of its fingerprint.
    max_pause_s: Annotated[float | None, or_auto(values.number_within(*PAUSE_BOUNDS_S)), Field(repr=False)] = None
    share: Annotated[float, PlainValidator(values.number_within(*SHARE_BOUNDS)), Field(repr=False)] = 0.5

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.max_chunk_tokens and (self.min_chunk_tokens or 0) > self.max_chunk_tokens:
            raise ValueError(
                f"min_chunk_tokens {self.min_chunk_tokens} is above max_chunk_tokens {self.max_chunk_tokens}"
            )
        return self


class Disk(Section):
    path: Annotated[Text, matching(r"/.*", "an absolute path, which it must be since each node has its own")]
    size: Annotated[int, PlainValidator(values.size_bytes)]


class PrefixCache(Section):
    keep: bool = True
    disk: Disk | None = None


class Tls(Section):
    cert_file: Text
    key_file: Text


class Gateway(Section):
    enabled: bool = True
    api_keys_file: Text | None = None
    tls: Tls | None = None
    request_log: Text | None = None
    hold_s: Seconds = Bounds.hold_s
    max_body_bytes: Annotated[int, PlainValidator(values.size_bytes)] = Bounds.max_body_bytes
    max_held_requests: Annotated[int, BeforeValidator(values.not_a_flag), Field(ge=0, le=100_000)] = (
        Bounds.max_held_requests
    )
    max_held_bytes: Annotated[int, PlainValidator(values.size_bytes)] = Bounds.max_held_bytes

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.hold_s, self.max_body_bytes, self.max_held_requests, self.max_held_bytes)


class Admin(Section):
    listen: Listen = units.parse_address(DEFAULT_ADMIN_ADDRESS)
    token_file: Text | None = None
    tls: Tls | None = None


class Metrics(Section):
    listen: Listen = Address("127.0.0.1", 9400)
    prometheus_url: Text | None = None

    @field_validator("prometheus_url")
    @classmethod
    def _plain_url(cls, url: str) -> str:
        if "@" in url:
            raise ValueError("it cannot have a user or a password")
        parts = re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(?::(\d{1,5}))?(/[\w./~%-]*)?", url, re.ASCII)
        if parts is None or not 0 < int(parts[2] or 80) < 65536:
            raise ValueError(f"{url!r} is not a server's address, such as http://127.0.0.1:9090")
        return url


class Config(Section):
    version: int = FORMAT_VERSION
    name: (
        Annotated[Text, matching(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", "up to 63 letters, digits, '.', '_' and '-'")]
        | None
    ) = None
    engine: Annotated[str, PlainValidator(one_of(*ENGINES))] = "sglang"
    model: Text
    device: Annotated[str | None, or_auto(one_of("auto", "cpu", "cuda"))] = None
    parallel: Parallel = Parallel()
    replicas: Annotated[int, BeforeValidator(values.not_a_flag), Field(ge=1, le=MAX_REPLICAS)] = 1
    placement: list[Placement] = []
    max_context_tokens: Annotated[int | None, or_auto(values.context_tokens)] = None
    listen: Listen = Address("127.0.0.1", 8000)
    gateway: Gateway = Gateway()
    python: Text | None = None
    container: Container | None = None
    engine_args: EngineArguments = []
    env: Env = {}
    adapters: list[Adapter] = []
    memory: Memory = Memory()
    prefill: Prefill = Prefill()
    prefix_cache: PrefixCache = PrefixCache()
    standby: Annotated[bool | None, or_auto(values.switch)] = None
    check_answers: bool = True
    boot_timeout_s: Annotated[float, Field(gt=0, le=7 * 24 * 3600)] = 3600
    stall_timeout_s: Annotated[float, Field(ge=4, le=7 * 24 * 3600)] = 120
    drain_timeout_s: Seconds = DRAIN_S
    state_dir: Text | None = None
    admin: Admin = Admin()
    metrics: Metrics = Metrics()

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != FORMAT_VERSION:
            raise ValueError(f"this Tidegate reads config version {FORMAT_VERSION}, not {version}")
        return version

    @field_validator("memory")
    @classmethod
    def _has_one_fraction(cls, memory: Memory, earlier: ValidationInfo) -> Memory:
        engine = ENGINES.get(earlier.data.get("engine", ""))
        if memory.fraction and engine and has_any(engine.fraction_flag, earlier.data.get("engine_args", ())):
            raise ValueError(
                f"fraction is the engine's {engine.fraction_flag.split()[0]}; take that out of engine_args"
            )
        return memory

    def launch_chunk_tokens(self, device: str | None) -> int | None:
        """Return the chunk that the engine is launched with, or None to leave that to the engine."""
        prefill = self.prefill
        if prefill.max_chunk_tokens is None and device == "cpu":
            return max(CPU_CHUNK_TOKENS, prefill.min_chunk_tokens or 0)
        return prefill.max_chunk_tokens

    @property
    def is_replicated(self) -> bool:
        """Tell whether the config states `replicas`, and so lets the deployment take room for more than one."""
        return "replicas" in self.model_fields_set

    @property
    def listeners(self) -> dict[str, Address]:
        return {"listen": self.listen, "admin.listen": self.admin.listen, "metrics.listen": self.metrics.listen}

    @property
    def barred(self) -> Lacks:
        return ENGINES[self.engine].bars(self.layout)

    @property
    def mode(self) -> str:
        """Return the mode in force if the engine's build has every hook. The same goes for `levers`."""
        return grant(self.memory.mode, self.barred)[0]

    @property
    def levers(self) -> Levers:
        return grant(self.memory.mode, self.barred, self.memory.probe)[1]

    @property
    def layout(self) -> Layout:
        return ENGINES[self.engine].layout(Layout(**self.parallel.model_dump(exclude={"check"})), self.engine_args)

    @property
    def container_spec(self) -> ContainerSpec | None:
        if (container := self.container) is None:
            return None
        return ContainerSpec(container.image, container.runtime, tuple(container.args), tuple(container.setup))

    @property
    def disk_spec(self) -> DiskSpec | None:
        disk = self.prefix_cache.disk
        return None if disk is None else DiskSpec(disk.path, disk.size)

    @property
    def deployment_name(self) -> str:
        return self.name or as_file_name(Path(self.model).name)


def as_file_name(text: str) -> str:
    return re.sub(r"[^a-z0-9_.]+", "-", text.lower()).strip("-.")[:63] or "model"


def state_folder(config: Config, base: Path) -> Path:
    default = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "tidegate")
    return (locate(config.state_dir, base) if config.state_dir else default) / config.deployment_name


def locate(path: str, base: Path) -> Path:
    """Links are not followed: a virtual environment's interpreter is one."""
    return base / os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
