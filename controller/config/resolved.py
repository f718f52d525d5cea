"""Everything that can be checked before anything starts."""

import ast
import functools
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tidegate.controller.config import entries, spelling
from tidegate.controller.config.contradictions import context_problems, contradictions
from tidegate.controller.config.credentials import Credentials, read_credentials
from tidegate.controller.config.documents import read_file
from tidegate.controller.config.entries import Listing
from tidegate.controller.config.gateway_access import access_problems
from tidegate.controller.config.hand_tuning import HandTuning, take_over
from tidegate.controller.config.key_checks import key_problems, stated_keys
from tidegate.controller.config.layout import LayoutVerdict, judge_layout
from tidegate.controller.config.loading import load_config, parse_config, parse_entries
from tidegate.controller.config.models import Model, model_of
from tidegate.controller.config.schema import Adapter, Config, locate, state_folder
from tidegate.controller.config.source import Source
from tidegate.controller.errors import Refusal
from tidegate.controller.storage import replica_folder
from tidegate.workers.engines import ENGINES
from tidegate.workers.engines.flags import Options
from tidegate.workers.runtimes.run_args import read_args
from tidegate.workers.runtimes.secrecy import Secrets
from tidegate.workers.spec import AdapterSource, DiskSpec

MAX_NAME_BYTES = 255
_NOT_OF_THE_LAUNCH = re.compile(
    r"version|name|replicas|state_dir|standby|\w+_timeout_s|parallel\.check|start|idle_stop_s|aliases\[\d+\]|"
    r"(admin|metrics)\..*|gateway\.(?!enabled|api_keys_file).*"
)
_OF_THE_DEPLOYMENT = re.compile(rf"({'|'.join(entries.DEPLOYMENT_KEYS)})(\..*)?")


@dataclass(frozen=True)
class ResolvedConfig:
    """A config with everything that it points to looked up.

    With `models`, it stands for the deployment's own keys, and has one of its kind for each entry.
    """

    document: dict[str, Any]  # the config as it was typed
    folder: Path
    model: Model
    verdict: LayoutVerdict
    adapters: tuple[AdapterSource, ...]
    hand_tuning: HandTuning
    credentials: Credentials
    problems: tuple[str, ...]
    replica: int = 0  # its number in the deployment
    listing: Listing | None = None  # of an entry
    entries: tuple["ResolvedConfig", ...] = ()

    @property
    def models(self) -> tuple["ResolvedConfig", ...]:
        """Return the configs that engines are launched from."""
        return self.entries or (self,)

    @property
    def model_name(self) -> str:
        """Return an entry's name, or else nothing."""
        return self.listing.name if self.listing else ""

    @property
    def numbers(self) -> range:
        """Return those of its replicas."""
        base = self.listing.base if self.listing else 0
        return range(base, base + self.config.replicas)

    def of_replica(self, replica: int) -> "ResolvedConfig":
        """Return the config with only that replica's part of `placement`, and with folders of its own."""
        if self.entries:
            entry = next((entry for entry in self.entries if entry.numbers.start == entries.base_of(replica)), None)
            return self if entry is None else entry.of_replica(replica)
        nodes, index = self.config.parallel.nodes, entries.index_of(replica)
        placement = list(self.document.get("placement") or ())[index * nodes : (index + 1) * nodes]
        return replace(self, document=self.document | {"placement": placement}, replica=replica)

    @functools.cached_property
    def config(self) -> Config:
        return parse_config(self.document)

    @property
    def secrets(self) -> Secrets:
        return self.launch_secrets | Secrets.among(os.environ) | Secrets([self.credentials.token or ""])

    @property
    def launch_secrets(self) -> Secrets:
        """Return the secrets in the launch settings, which the workers get anyway."""
        secrets = Secrets.among(self.config.env, self.config.engine_args)
        if container := self.config.container:
            secrets |= Secrets.among(read_args(container.args, self.folder).variables, container.args)
            secrets |= Secrets.in_commands(container.setup)
        for node in self.config.placement:
            secrets |= Secrets.among(node.env)
        for entry in self.entries:
            secrets |= entry.launch_secrets
        return secrets

    def settings(self) -> dict[str, str]:
        """Return the value of each dotted key, as a config spells it."""
        adapters = [
            f"{adapter.name} ({hashlib.sha256(adapter.source).hexdigest()[:12]}) on {adapter.module}"
            for adapter in self.adapters
        ]
        settings = dict(spelling.flatten("", dict(self.config) | {"adapters": adapters}))
        if self.entries:
            return {key: value for key, value in settings.items() if _OF_THE_DEPLOYMENT.fullmatch(key)}
        if self.listing:
            settings |= spelling.flatten("", self.listing.model_dump(exclude={"name"}, exclude_none=True))
            return {key: value for key, value in settings.items() if not _OF_THE_DEPLOYMENT.fullmatch(key)}
        return settings

    def launch_settings(self) -> dict[str, str]:
        """Return the settings that cannot change without a new launch."""
        if self.entries:
            return {}
        return {key: value for key, value in self.settings().items() if not _NOT_OF_THE_LAUNCH.fullmatch(key)}

    @property
    def python(self) -> str | None:
        python = self.config.python
        if python and "/" in python and not self.config.container:
            return str(locate(python, self.folder))
        return python

    @property
    def state_folder(self) -> Path:
        return self._own_part(state_folder(self.config, self.folder))

    @property
    def disk_spec(self) -> DiskSpec | None:
        disk = self.config.disk_spec
        return replace(disk, path=str(self._own_part(Path(disk.path)))) if disk and self.replica else disk

    def _own_part(self, folder: Path) -> Path:
        return replica_folder(
            folder / self.listing.folder_name if self.listing else folder, entries.index_of(self.replica)
        )

    def fingerprint(self, device: str, engine_version: str) -> str:
        """Two boots with the same one take the same memory in graph capture and warm-up."""
        return self._digest(self._rank_args, device, engine_version)

    def ranks_fingerprint(self, device: str) -> str:
        """Two boots with the same one get the same budget, if they find as much memory."""
        return self._digest(self._rank_args, device, self._memory_settings)

    def memory_fingerprint(self, device: str) -> str:
        """Return the name of this config's lessons. It covers the HTTP server's flags too, as stored names do."""
        return self._digest(self.config.engine_args, device, self._memory_settings)

    @property
    def _rank_args(self) -> list[str]:
        return ENGINES[self.config.engine].rank_args(self.config.engine_args)

    @property
    def _memory_settings(self) -> str:
        return repr((self.config.memory.model_copy(update={"mode": self.config.mode}), self.config.prefill))

    def _digest(self, engine_args: list[str], device: str, rest: str) -> str:
        config = self.config
        keys = {"engine", "model", "parallel", "placement", "engine_args", "env", "container"}
        # Keys that a config does not use are left out, so that reports and lessons from before those keys still match.
        unused = {"parallel": {"check", *(key for key in ("pp", "dp") if getattr(config.parallel, key) == 1)}}
        if config.container is None:
            keys.remove("container")
        elif not config.container.setup:
            unused["container"] = {"setup"}
        settings = config.model_dump(include=keys, exclude=unused) | {"engine_args": engine_args}
        sizes = (config.max_context_tokens, config.launch_chunk_tokens(device), config.memory.probe, config.mode)
        launch = (settings, sizes, self.adapters, device, rest)
        # An engine may lay its cache out in another way for a connector.
        described = (launch, "disk") if config.prefix_cache.disk else launch
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]

    def require_legal_on(self, device: str) -> None:
        _judge(self.config, self.model, device).require_legal()

    def require_sound(self) -> "ResolvedConfig":
        if self.problems:
            raise Refusal(*self.problems)
        return self


def examine(source: Source, note: Callable[[str], None] = lambda _: None) -> ResolvedConfig:
    _, folder, document = load_config(source, note)
    return examine_document(document, folder)


def examine_document(
    document: dict[str, Any],
    folder: Path,
    sources: Mapping[str, bytes] | None = None,
    credentials: Credentials | None = None,
    last_models: Mapping[str, Model] | None = None,
) -> ResolvedConfig:
    """Raises a `Refusal` only for what keeps it from looking further. The other problems are all listed.

    `sources`, by an adapter's `file`, and `credentials` stand in for files. `last_models`, by an entry's name, stand in
    for those that cannot be found now, so that only their own boots fail.
    """
    config = parse_config(document)
    problems = [*_clashing_listeners(config), *access_problems(config.gateway, folder)]
    if too_long := [part for part in Path(config.state_dir or "").parts if len(os.fsencode(part)) > MAX_NAME_BYTES]:
        problems.append(f"state_dir: {too_long[0][:40]}... is too long for a folder's name")
    try:
        credentials = credentials or read_credentials(config.admin, folder)
    except Refusal as refusal:
        credentials = Credentials()
        problems += refusal.problems
    listings = [listing for listing, _ in parse_entries(document)]
    documents = [own_document for _, own_document in entries.split(document)]
    models = []
    for listing, own_document in itertools.zip_longest(listings, documents or [document]):
        last_model = last_models.get(listing.name) if listing and last_models else None
        try:
            models.append(_examine_model(own_document, folder, sources or {}, credentials, listing, last_model))
            own_problems = models[-1].problems
        except Refusal as refusal:
            own_problems = refusal.problems
        problems += (entries.with_prefix(listing.name, text) if listing else text for text in own_problems)
    if len(models) < max(1, len(listings)):
        raise Refusal(*problems)
    if not listings:
        return replace(models[0], problems=tuple(problems))
    problems += _problems_among(models, config)
    first = models[0]  # nothing reads the deployment's own model
    return ResolvedConfig(
        document, folder, first.model, first.verdict, (), HandTuning(), credentials, tuple(problems), entries=(*models,)
    )


def _problems_among(models: Sequence[ResolvedConfig], config: Config) -> Iterator[str]:
    if not config.gateway.enabled:
        yield "models: they need the gateway, which chooses among them; remove gateway.enabled: false"
    first, *others = models
    for other in others:
        if set(stated_keys(other.config, other.folder)) != set(stated_keys(first.config, first.folder)):
            yield (
                f"models: {first.model_name} and {other.model_name} have different API keys, and one endpoint has one "
                "set of keys; give all the same, or use gateway.api_keys_file"
            )


def _clashing_listeners(config: Config) -> Iterator[str]:
    for address in set(config.listeners.values()):
        keys = [key for key, other in config.listeners.items() if other == address]
        if len(keys) > 1:
            yield f"{' and '.join(keys)} are both {address}"


def _examine_model(
    document: dict[str, Any],
    folder: Path,
    sources: Mapping[str, bytes],
    credentials: Credentials,
    listing: Listing | None,
    last_model: Model | None,
) -> ResolvedConfig:
    config = parse_config(document)
    problems = [*contradictions(config, is_entry=listing is not None), *key_problems(config, folder)]
    if config.container:
        problems += read_args(config.container.args, folder).problems
    adapters = []
    for index, adapter in enumerate(config.adapters):
        try:
            adapters.append(_read_adapter(adapter, folder, f"adapters[{index}].file", sources))
        except Refusal as refusal:
            problems += refusal.problems
    try:
        hand_tuning = take_over(config)
    except Refusal as refusal:
        hand_tuning = HandTuning()
        problems += refusal.problems
    # On a cluster the interpreter need only exist on the nodes, and each worker looks for itself.
    python = "" if config.container else config.python or ""
    if "/" in python and not python.startswith(("/", "~")) and not shutil.which(locate(python, folder)):
        problems.append(f"python: {locate(python, folder)} is not an executable file")
    try:
        model = model_of(config, folder)
    except Refusal as refusal:
        if last_model is None:
            raise Refusal(*problems, *refusal.problems) from None
        model = last_model
    verdict = _judge(config, model, config.device)
    problems += [*verdict.problems, *context_problems(config, model)]
    found = (model, verdict, tuple(adapters), hand_tuning, credentials)
    return ResolvedConfig(document, folder, *found, tuple(problems), listing=listing)


def _judge(config: Config, model: Model, device: str | None) -> LayoutVerdict:
    options = Options(device, config.engine_args, config.env)
    return judge_layout(ENGINES[config.engine], model.shape, config.layout, options, config.parallel.check)


def _read_adapter(adapter: Adapter, folder: Path, key: str, sources: Mapping[str, bytes]) -> AdapterSource:
    path = locate(adapter.file, folder)
    source = sources[adapter.file] if adapter.file in sources else read_file(path, key)
    try:
        ast.parse(source)
    except SyntaxError as error:
        raise Refusal(f"{key}: {path}, line {error.lineno}: {error.msg}") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise Refusal(f"{key}: {path}: {error}") from error
    if b"install" not in source:
        raise Refusal(f"{key}: {path} defines no install(module)")
    return AdapterSource(path.name, adapter.module, source)
