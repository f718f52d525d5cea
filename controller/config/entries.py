"""`models:`. Each entry, with the defaults from the top level, is the config of one model. Pure."""

import contextlib
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from tidegate.controller.config.schema import Config, Section, as_file_name
from tidegate.controller.config.values import Text, matching, one_of
from tidegate.controller.errors import Refusal
from tidegate.workers.engines.flags import listed_after

MAX_MODELS = 64
DEFAULT_NAME = "models"
DEPLOYMENT_KEYS = ("version", "name", "listen", "gateway", "device", "state_dir", "admin", "metrics")
# A replica's number is its model's base and its own. The base follows from the name, so it outlasts any `apply`.
NUMBERS_PER_MODEL = 1000
_BASES = 2_000_000  # the admin API's numbers have 31 bits
_BEGINS_WITH_A_KEY = re.compile(r"[a-z_][\w.\[\]]*(:|$)")

Document = dict[str, Any]
Name = Annotated[Text, matching(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,200}", "a name of up to 200 printable characters")]
Names = Annotated[list[Name], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Listing(Section):
    """The keys that only an entry has."""

    name: Name
    aliases: Names = Field(default_factory=list)
    start: Annotated[str, PlainValidator(one_of("always", "on_demand"))] = "always"
    idle_stop_s: Annotated[float, Field(gt=0, le=365 * 24 * 3600)] | None = None

    @model_validator(mode="after")
    def _stops_only_on_demand(self) -> Self:
        if self.idle_stop_s and not self.is_on_demand:
            raise ValueError("idle_stop_s is only for a model with `start: on_demand`")
        return self

    @property
    def is_on_demand(self) -> bool:
        return self.start == "on_demand"

    @property
    def base(self) -> int:
        return base_of_name(self.name)

    @property
    def folder_name(self) -> str:
        return folder_of_name(self.name)

    @property
    def served_name(self) -> str:
        """SGLang reads what follows a colon as a LoRA's name."""
        return self.name.replace(":", "-")

    def engine_names(self, config: Config) -> list[str]:
        """Return the names that the engine is launched with, its own first."""
        loras = listed_after("--lora-modules", config.engine_args)
        lora_names = [lora.partition("=")[0] for lora in loras if not lora.startswith("{")]
        return [*(listed_after("--served-model-name", config.engine_args) or [self.served_name]), *lora_names]


def base_of_name(name: str) -> int:
    return (1 + zlib.crc32(name.encode()) % _BASES) * NUMBERS_PER_MODEL


def folder_of_name(name: str) -> str:
    return f"model-{as_file_name(name)}"


def base_of(number: int) -> int:
    """Return the number of the model's first replica, which is 0 without `models`."""
    return number - index_of(number)


def index_of(number: int) -> int:
    """Return which of its model's replicas that is."""
    return number % NUMBERS_PER_MODEL


def has_models(document: Mapping[str, Any]) -> bool:
    return document.get("models") is not None


def split(document: Mapping[str, Any]) -> list[tuple[Document, Document]]:
    """Return for each entry its listing, and a config that has only that model. Without `models`, there is none."""
    if not has_models(document):
        return []
    if problems := list(_problems_of_form(document)):
        raise Refusal(*problems)
    defaults = {key: value for key, value in document.items() if key not in ("models", "name")}
    pairs = []
    for entry in document["models"]:
        merged = _merged(defaults, entry)
        listing = {key: merged.pop(key) for key in Listing.model_fields if key in merged}
        if listing.get("name") is None:
            listing["name"] = str(merged.get("model") or "model").rstrip("/").rpartition("/")[2]
        if "idle_stop_s" not in entry and str(listing.get("start")).strip().lower() != "on_demand":
            listing.pop("idle_stop_s", None)  # the default is for those that it can apply to
        pairs.append((listing, merged | {"name": document.get("name") or DEFAULT_NAME}))
    return pairs


def with_each_changed(document: Mapping[str, Any], change: Callable[[Document], Document]) -> Document:
    """Return the document with its defaults written into the entries. `change` gets the config of each model."""
    listed = []
    for listing, own in split(document):
        with naming(str(listing["name"])):
            listed.append(listing | {key: value for key, value in change(own).items() if key not in DEPLOYMENT_KEYS})
    return {key: document[key] for key in DEPLOYMENT_KEYS if key in document} | {"models": listed}


def of_deployment(document: Mapping[str, Any], listed: Sequence[tuple[Listing, Config]]) -> Document:
    """Return a config with only the deployment's own keys. No engine is ever launched from it."""
    stated = {key: document[key] for key in DEPLOYMENT_KEYS if document.get(key) is not None}
    names = ", ".join(listing.name for listing, _ in listed)
    timeouts = {
        "drain_timeout_s": max(config.drain_timeout_s for _, config in listed),
        "boot_timeout_s": max(config.boot_timeout_s for _, config in listed),
    }
    return {"name": DEFAULT_NAME, **stated, "model": names[:1000], **timeouts}


def clashes(listed: Sequence[tuple[Listing, Config]]) -> Iterator[str]:
    """Yield the names by which a request, a folder or a number would stand for two models."""
    owners: dict[object, int] = {}
    for index, (listing, _) in enumerate(listed):
        for name in dict.fromkeys((listing.name, *listing.aliases)):
            if (other := owners.setdefault(name, index)) != index:
                yield f"models[{index}]: {name} is also a name of models[{other}]; give each model its own `name`"
        if owners[listing.name] != index:
            continue
        for kind, value in (("folder", listing.folder_name), ("number", listing.base)):
            if (other := owners.setdefault((kind, value), index)) != index:
                yield f"models[{index}]: {listing.name} and {listed[other][0].name} would get one {kind}; rename one"


def with_prefix(name: str, problem: str) -> str:
    if not name:
        return problem
    return f"models[{name}].{problem}" if _BEGINS_WITH_A_KEY.match(problem) else f"models[{name}]: {problem}"


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Say in a refusal which entry it is about, unless the name is empty."""
    try:
        yield
    except Refusal as refusal:
        raise Refusal(*(with_prefix(name, problem) for problem in refusal.problems)) from None


def _problems_of_form(document: Mapping[str, Any]) -> Iterator[str]:
    entries = document["models"]
    if document.get("model") is not None:
        yield "model: it cannot stand beside `models`; make it an entry of that list"
    if document.get("aliases") is not None:
        yield "aliases: they name one model, so put them into its entry"
    if not (isinstance(entries, list) and entries):
        yield "models: it must be a list with at least one entry, such as `- {name: chat, model: /models/chat}`"
        return
    if len(entries) > MAX_MODELS:
        yield f"models: it has more than the limit of {MAX_MODELS} entries"
        return
    for index, entry in enumerate(entries):
        if not isinstance(entry, dict):
            yield f"models[{index}]: it must be a mapping with at least `model: NAME_OR_FOLDER`"
            continue
        for key in (key for key in entry if key != "name" and key in (*DEPLOYMENT_KEYS, "models")):
            yield f"models[{index}].{key}: this is the whole deployment's; put it at the top level"


def _merged(defaults: Mapping[str, Any], entry: Mapping[str, Any]) -> Document:
    """Mappings are merged key by key. Any other value of the entry replaces the default, and null removes it."""
    merged = dict(defaults)
    for key, value in entry.items():
        default = merged.get(key)
        if value is None and key in merged:
            del merged[key]
        else:
            merged[key] = _merged(default, value) if isinstance(value, dict) and isinstance(default, dict) else value
    return merged
