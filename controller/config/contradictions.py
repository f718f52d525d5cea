"""Find the keys of one model's config that do not go together. Pure."""

from collections.abc import Iterator

from tidegate.adapters.protocol.levers import Lever, describe
from tidegate.controller.config import typesetting
from tidegate.controller.config.models import Model
from tidegate.controller.config.schema import Adapter, Config, Placement
from tidegate.controller.config.units import is_loopback
from tidegate.workers.engines import ENGINES
from tidegate.workers.engines.base import OWN_SIZING
from tidegate.workers.engines.flags import has_any

_LONGER_CONTEXT_SWITCHES = ("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", "VLLM_ALLOW_LONG_MAX_MODEL_LEN")
_MODEL_OVERRIDE_FLAGS = "--json-model-override-args --hf-overrides --rope-scaling"


def contradictions(config: Config, is_entry: bool) -> Iterator[str]:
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
        gets_key = config.gateway.api_keys_file is not None or config.replicas > 1 or is_entry
        has_key = gets_key or bool(engine.api_keys(config.engine_args, env))
        if problem := engine.front_end_problem(env, has_key):
            yield f"env: {problem}"
            break
    listed, nodes = len(config.placement), config.parallel.nodes
    if listed % nodes or (listed > nodes and not config.is_replicated):
        yield f"placement: it lists {listed} nodes, and parallel.nodes is {nodes}"
    if config.replicas > 1 and not config.gateway.enabled:
        yield "replicas: more than one needs the gateway, which chooses among them; remove gateway.enabled: false"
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


def context_problems(config: Config, model: Model) -> Iterator[str]:
    asked = config.max_context_tokens
    longest = model.shape.context_tokens
    flags = [word.partition(".")[0] for word in config.engine_args]  # vLLM also takes --hf-overrides.KEY
    overridden = any(name in config.env for name in _LONGER_CONTEXT_SWITCHES) or has_any(_MODEL_OVERRIDE_FLAGS, flags)
    if asked and longest and asked > longest and not overridden:
        yield f"max_context_tokens: {asked:,} is more than the model's {longest:,}"
