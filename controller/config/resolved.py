"""Everything that can be checked before anything starts."""

import ast
import functools
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tidegate.adapters.protocol.levers import Lever, describe
from tidegate.controller.config import spelling, typesetting
from tidegate.controller.config.credentials import Credentials, read_credentials
from tidegate.controller.config.documents import read_file
from tidegate.controller.config.gateway_access import access_problems
from tidegate.controller.config.hand_tuning import HandTuning, take_over
from tidegate.controller.config.key_checks import key_problems
from tidegate.controller.config.layout import LayoutVerdict, judge_layout
from tidegate.controller.config.loading import load_config, parse_config
from tidegate.controller.config.models import Model, model_of
from tidegate.controller.config.schema import Adapter, Config, Placement, locate, state_folder
from tidegate.controller.config.source import Source
from tidegate.controller.config.units import is_loopback
from tidegate.controller.errors import Refusal
from tidegate.controller.storage import replica_folder
from tidegate.workers.engines import ENGINES
from tidegate.workers.engines.base import OWN_SIZING
from tidegate.workers.engines.flags import Options, has_any
from tidegate.workers.runtimes.run_args import read_args
from tidegate.workers.runtimes.secrecy import Secrets
from tidegate.workers.spec import AdapterSource, DiskSpec

_LONGER_CONTEXT_SWITCHES = ("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", "VLLM_ALLOW_LONG_MAX_MODEL_LEN")
MAX_NAME_BYTES = 255
_NOT_OF_THE_LAUNCH = re.compile(
    r"version|name|replicas|state_dir|standby|\w+_timeout_s|parallel\.check|(admin|metrics)\..*|gateway\.(?!enabled|api_keys_file).*"
)
_MODEL_OVERRIDE_FLAGS = "--json-model-override-args --hf-overrides --rope-scaling"


@dataclass(frozen=True)
class ResolvedConfig:
    """A config with everything that it points to looked up."""

    document: dict[str, Any]  # the config as it was typed
    folder: Path
    model: Model
    verdict: LayoutVerdict
    adapters: tuple[AdapterSource, ...]
    hand_tuning: HandTuning
    credentials: Credentials
    problems: tuple[str, ...]
    replica: int = 0

    def of_replica(self, replica: int) -> "ResolvedConfig":
        """Return the config with only that replica's part of `placement`, and with folders of its own."""
        nodes = self.config.parallel.nodes
        placement = list(self.document.get("placement") or ())[replica * nodes : (replica + 1) * nodes]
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
        return secrets

    def settings(self) -> dict[str, str]:
        """Return the value of each dotted key, as a config spells it."""
        adapters = [
            f"{adapter.name} ({hashlib.sha256(adapter.source).hexdigest()[:12]}) on {adapter.module}"
            for adapter in self.adapters
        ]
        return dict(spelling.flatten("", dict(self.config) | {"adapters": adapters}))

    def launch_settings(self) -> dict[str, str]:
        """Return the settings that cannot change without a new launch."""
        return {key: value for key, value in self.settings().items() if not _NOT_OF_THE_LAUNCH.fullmatch(key)}

    @property
    def python(self) -> str | None:
        python = self.config.python
        if python and "/" in python and not self.config.container:
            return str(locate(python, self.folder))
        return python

    @property
    def state_folder(self) -> Path:
        return replica_folder(state_folder(self.config, self.folder), self.replica)

    @property
    def disk_spec(self) -> DiskSpec | None:
        disk = self.config.disk_spec
        return replace(disk, path=str(replica_folder(Path(disk.path), self.replica))) if disk and self.replica else disk

    def fingerprint(self, device: str, engine_version: str) -> str:
        """Two boots with the same one take the same memory in graph capture and warm-up."""
        config = self.config
        keys = {"engine", "model", "parallel", "placement", "engine_args", "env", "container"}
        # Keys that a config does not use are left out, so that reports and lessons from before those keys still match.
        unused = {"parallel": {"check", *(key for key in ("pp", "dp") if getattr(config.parallel, key) == 1)}}
        if config.container is None:
            keys.remove("container")
        elif not config.container.setup:
            unused["container"] = {"setup"}
        sizes = (config.max_context_tokens, config.launch_chunk_tokens(device), config.memory.probe, config.mode)
        launch = (config.model_dump(include=keys, exclude=unused), sizes, self.adapters, device, engine_version)
        # An engine may lay its cache out in another way for a connector.
        described = (launch, "disk") if config.prefix_cache.disk else launch
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]

    def memory_fingerprint(self, device: str) -> str:
        """Two boots with the same one run out of memory in the same place, if they find as much of it."""
        memory = self.config.memory.model_copy(update={"mode": self.config.mode})
        return self.fingerprint(device, repr((memory, self.config.prefill)))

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
) -> ResolvedConfig:
    """Raises a `Refusal` only for what keeps it from looking further. The other problems are all listed.

    `sources`, by an adapter's `file`, and `credentials` stand in for files.
    """
    config = parse_config(document)
    problems = [*_contradictions(config), *key_problems(config, folder), *access_problems(config.gateway, folder)]
    if config.container:
        problems += read_args(config.container.args, folder).problems
    adapters = []
    for index, adapter in enumerate(config.adapters):
        try:
            adapters.append(_read_adapter(adapter, folder, f"adapters[{index}].file", sources or {}))
        except Refusal as refusal:
            problems += refusal.problems
    try:
        credentials = credentials or read_credentials(config.admin, folder)
    except Refusal as refusal:
        credentials = Credentials()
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
        raise Refusal(*problems, *refusal.problems) from None
    verdict = _judge(config, model, config.device)
    problems += [*verdict.problems, *_context_problems(config, model)]
    return ResolvedConfig(document, folder, model, verdict, tuple(adapters), hand_tuning, credentials, tuple(problems))


def _judge(config: Config, model: Model, device: str | None) -> LayoutVerdict:
    options = Options(device, config.engine_args, config.env)
    return judge_layout(ENGINES[config.engine], model.shape, config.layout, options, config.parallel.check)


def _contradictions(config: Config) -> Iterator[str]:
    engine = ENGINES[config.engine]
    sizes_kv = Lever.KV in config.levers
    if config.engine_args and not config.engine_args[0].startswith("-"):
        yield (
            "engine_args: it begins with a command or a value; give only flags there, and the model as `model`. "
            "`tidegate import` turns a whole command into a config"
        )
    for word in config.engine_args:
        if problem := typesetting.problem_in(word):
            yield f"engine_args: {problem}"
            break
    yield from (f"engine_args: {clash}" for clash in engine.clashes(config.engine_args, config.layout, sizes_kv))
    if config.prefix_cache.disk:
        yield from (f"prefix_cache.disk: {why}" for why in engine.disk_objections(config.layout, config.engine_args))
        if not config.check_answers:
            yield "prefix_cache.disk: it needs check_answers, or blocks with NaN could outlast every restart"
    if config.memory.mode == "manage" and config.barred:
        yield f"memory.mode: manage cannot be had, and auto would guard it; {describe(config.barred)[0]}"
    if config.parallel.dp not in (1, config.layout.dp):
        yield f"parallel.dp is {config.parallel.dp}, and engine_args ask for {config.layout.dp} attention groups"
    if _shares_an_address(config, engine.address_variable):
        yield (
            f"env: {engine.address_variable} would give every node the same address; leave it out, "
            "or give each node its own in placement[].env"
        )
    for name in sorted(set(config.env).union(*(node.env for node in config.placement))):
        if name in engine.sizing_env and sizes_kv:
            yield f"env: {name} clashes with Tidegate: {engine.sizing_env[name]}; {OWN_SIZING}"
    for env in [config.env | node.env for node in config.placement] or [config.env]:
        gets_key = config.gateway.api_keys_file is not None or config.replicas > 1
        has_key = gets_key or bool(engine.api_keys(config.engine_args, env))
        if problem := engine.front_end_problem(env, has_key):
            yield f"env: {problem}"
            break
    if too_long := [part for part in Path(config.state_dir or "").parts if len(os.fsencode(part)) > MAX_NAME_BYTES]:
        yield f"state_dir: {too_long[0][:40]}... is too long for a folder's name"
    listed, nodes = len(config.placement), config.parallel.nodes
    if listed % nodes or (listed > nodes and not config.is_replicated):
        yield f"placement: it lists {listed} nodes, and parallel.nodes is {nodes}"
    if config.replicas > 1 and not config.gateway.enabled:
        yield "replicas: more than one needs the gateway, which chooses among them; remove gateway.enabled: false"
    for address in set(config.listeners.values()):
        keys = [key for key, other in config.listeners.items() if other == address]
        if len(keys) > 1:
            yield f"{' and '.join(keys)} are both {address}"
    first_at: dict[Adapter, int] = {}
    for index, adapter in enumerate(config.adapters):
        if first_at.setdefault(adapter, index) != index:
            yield f"adapters[{index}]: {adapter.file} is listed twice for {adapter.module}"
    kv_tokens = config.memory.kv.tokens if config.memory.kv else None
    if kv_tokens and (config.max_context_tokens or 0) > kv_tokens:
        yield f"memory.kv: {kv_tokens:,} tokens are too few for max_context_tokens of {config.max_context_tokens:,}"


def _shares_an_address(config: Config, variable: str) -> bool:
    """Tell whether several machines would get one address. Workers on one machine may share it."""
    unplaced = config.parallel.nodes * config.replicas - len(config.placement)
    placements = [*config.placement, *[Placement()] * unplaced]
    nodes = [node for node in placements if variable not in node.env]
    address = config.env.get(variable)
    if len(nodes) < 2 or not address:
        return False
    hosts = {node.address for node in nodes}
    on_one_machine = len(hosts) == 1 and None not in hosts
    return not (on_one_machine or all(is_loopback(host) for host in (address, *hosts) if host))


def _context_problems(config: Config, model: Model) -> Iterator[str]:
    asked = config.max_context_tokens
    longest = model.shape.context_tokens
    flags = [word.partition(".")[0] for word in config.engine_args]  # vLLM also takes --hf-overrides.KEY
    overridden = any(name in config.env for name in _LONGER_CONTEXT_SWITCHES) or has_any(_MODEL_OVERRIDE_FLAGS, flags)
    if asked and longest and asked > longest and not overridden:
        yield f"max_context_tokens: {asked:,} is more than the model's {longest:,}"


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
