"""SGLang's command line, its environment, and its route for live settings."""

import dataclasses
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tidegate.adapters.access import keys
from tidegate.adapters.protocol.levers import SCHEDULING, Lacks, Lever, Levers
from tidegate.adapters.protocol.messages import Knobs, encode
from tidegate.adapters.sglang import builds, knob_route
from tidegate.adapters.sglang.steps import KNOBS_KEY
from tidegate.adapters.sglang.targets import ADMIN_KEY_VARIABLE, V41_DEFAULT_BYTES
from tidegate.workers.engines.base import OWN_FRACTION, OWN_TLS, Engine, InstallStep
from tidegate.workers.engines.flags import Options, above_one, command_line, has_any, number_of, without
from tidegate.workers.engines.model import ModelShape
from tidegate.workers.engines.sglang import install
from tidegate.workers.engines.sglang.layout import objections
from tidegate.workers.node import network
from tidegate.workers.spec import Address, LaunchError, LaunchSpec, Layout

_TP = "--tp-size --tensor-parallel-size"
_DCP = "--dcp-size --decode-context-parallel-size"
_PP = "--pp-size --pipeline-parallel-size"
_DP = "--dp-size --data-parallel-size"
_ATTENTION_DP = "--attn-dp-size --attention-data-parallel-size --dwdp-size"
_FRACTION = "--mem-fraction-static"
_RESERVED_FLAGS = {
    "--model-path": "set `model`",
    _TP: "set `parallel.tp`",
    _DCP: "set `parallel.dcp`",
    _PP: "set `parallel.pp`",
    _DP: "set `parallel.dp`",
    "--nnodes --node-rank --dist-init-addr --nccl-init-addr": "set `parallel.nodes`",
    "--host --port": "set `listen`",
    "--device": "set `device`",
    "--context-length": "set `max_context_tokens`",
    "--chunked-prefill-size": "set `prefill.max_chunk_tokens`",
    "--admin-api-key": f"set {ADMIN_KEY_VARIABLE} in `env`",
    "--use-ray": "it starts the ranks itself",
    "--ssl-keyfile --ssl-certfile": OWN_TLS,
    "--config": "it cannot check a second config file; list the flags in `engine_args`",
}
_SIZING_FLAGS = {
    _FRACTION: OWN_FRACTION,
    "--max-total-tokens --enable-unified-memory": "it sizes the KV cache; to pin the size, set `memory.kv`",
}
_SCHEDULING_FLAGS: dict[str, Levers] = {
    "--prefill-decode-interval --enable-prefill-delayer": (Lever.SHARING,),
    "--schedule-policy --enable-hisparse": (Lever.ORDERING,),
    "--disaggregation-mode=prefill --disaggregation-mode=decode --enable-pdmux --dllm-algorithm": SCHEDULING,
}

_DISK_PAGE_TOKENS = 64  # a page is a file, and SGLang's default has one token
_NOT_WITH_DISK = {
    "--enable-hierarchical-cache --enable-unified-cache-external-linker --enable-lmcache --radix-cache-backend": (
        "it is the prefix cache's outside store itself"
    ),
    "--disable-radix-cache": "it extends the prefix cache",
    "--enable-memory-saver": "that takes the cache's memory away under its transfers",
}

_CPU_DEFAULTS = {
    "--dtype": "float32",
    "--attention-backend": "torch_native",
    "--disable-overlap-schedule": True,
    "--max-running-requests": 32,  # memory is kept free for sampling that many at once
    "--sleep-on-idle": True,  # or an idle rank spins on a whole core
}
_FLAGS_THAT_MOVE_WEIGHTS = {
    "--enable-eplb": "expert rebalancing",
    "--elastic-ep-backend": "elastic expert parallelism",
    "--enable-memory-saver": "sleep mode",
    "--cpu-offload-gb --offload-group-size": "offloading to the host",
}
_SERVER_FLAGS = """
    --api-key --served-model-name --tool-call-parser --reasoning-parser
    --chat-template --hf-chat-template-name --default-chat-template-kwargs
    --enable-cache-report --stream-response-default-include-usage
    --log-level --log-level-http --log-requests --log-requests-level
"""


class SGLang(Engine):
    name = "sglang"
    ready_paths = ("/ready", "/health")
    rank_tag = re.compile(r"\[[^\]]*\]")
    kv_pin_unit = "tokens"
    reserved_flags = _RESERVED_FLAGS
    address_variable = "SGLANG_HOST_IP"
    requests_flag = "--max-running-requests"
    fraction_flag = _FRACTION
    usual_chunk_tokens = 8192
    logits_bytes = V41_DEFAULT_BYTES
    takes_unbounded_logits = True
    flags_that_move_weights = _FLAGS_THAT_MOVE_WEIGHTS
    server_flags = _SERVER_FLAGS
    streamed_families = ("deepseek_v41",)
    not_with_disk = _NOT_WITH_DISK
    sizing_flags = _SIZING_FLAGS
    scheduling_flags = _SCHEDULING_FLAGS
    sizing_env: Mapping[str, str] = {
        "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": "it sizes the KV cache; to pin the size, set `memory.kv`"
    }

    def install_steps(self, device: str) -> Sequence[InstallStep]:
        return install.STEPS[device]

    def layout(self, stated: Layout, engine_args: Sequence[str]) -> Layout:
        if (groups := _attention_groups(engine_args)) > 1:
            return dataclasses.replace(stated, dp=groups, dp_within_tp=True)
        return dataclasses.replace(stated, dp_within_tp=stated.dp > 1 and has_any("--enable-dp-attention", engine_args))

    def layout_flags(self, layout: Layout) -> Mapping[str, object]:
        return {_TP: layout.tp, _DCP: layout.dcp, _PP: layout.pp, _DP: layout.dp, "--nnodes": layout.nodes}

    def bars(self, layout: Layout) -> Lacks:
        in_step = layout.pp == 1 and not layout.dp_within_tp
        unsafe = {} if in_step else {Lever.CHUNKS: "the schedulers of this layout do not take knobs at one step"}
        return {**super().bars(layout), **unsafe}

    def objections(self, model: ModelShape, layout: Layout, options: Options) -> Iterator[str]:
        return objections(model, layout, options)

    def arguments(self, spec: LaunchSpec) -> list[str]:
        # The other nodes serve a health route of their own, which must not take the endpoint's port.
        listen = spec.listen if spec.node_rank == 0 else Address("127.0.0.1", network.free_port())
        rendezvous = Address(spec.node_addresses[0], spec.rendezvous_port)
        flags = {
            "--model-path": spec.model,
            "--served-model-name": spec.served_name,
            "--device": spec.device,
            "--host": listen.host,
            "--port": listen.port,
            "--tp-size": spec.layout.tp,
            # Older builds lack some of these flags.
            "--dcp-size": above_one(spec.layout.dcp),
            "--pp-size": above_one(spec.layout.pp),
            "--dp-size": above_one(spec.layout.dp // _attention_groups(spec.engine_args)),
            "--nnodes": spec.layout.nodes,
            "--node-rank": spec.node_rank,
            "--dist-init-addr": rendezvous if _is_one_world(spec.layout) else None,
            "--chunked-prefill-size": spec.max_chunk_tokens,
            "--context-length": spec.context_tokens,
            "--page-size": _DISK_PAGE_TOKENS if spec.disk else None,
            _FRACTION: spec.fraction,
            "--watchdog-timeout": spec.step_timeout_s,
            **(_CPU_DEFAULTS if spec.device == "cpu" else {}),
            **({self.requests_flag: spec.max_requests} if spec.max_requests else {}),
        }
        return ["-P", "-m", "sglang.launch_server", *command_line(flags, without(keys.FLAG, spec.engine_args))]

    def default_env(self, spec: LaunchSpec, scratch: Path) -> dict[str, str]:
        env = {
            **self.access_env(spec),
            knob_route.KEY_VARIABLE: secrets.token_hex(),
            self.address_variable: spec.node_address,  # or it looks for a route to a public address
            "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",  # the agreement deals with unequal ranks
        }
        if self.api_keys(spec.engine_args, env):  # /health needs no key, so it must not compute
            env["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = "0"
        if spec.layout.nodes == 1 and _is_one_world(spec.layout):  # other users can reach a port, but not this file
            env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/rendezvous"
        if spec.device == "cpu":
            cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
            env |= {
                "SGLANG_USE_CPU_ENGINE": "1",
                "SGLANG_CPU_OMP_THREADS_BIND": "|".join([cores] * spec.layout.world_size),
            }
        return env

    def admin_keys(self, env: Mapping[str, str]) -> tuple[str, ...]:
        return (env[ADMIN_KEY_VARIABLE],) if env.get(ADMIN_KEY_VARIABLE) else ()

    def front_end_problem(self, env: Mapping[str, str], has_key: bool) -> str | None:
        return builds.front_end_problem(env)

    def deliver(self, spec: LaunchSpec, env: Mapping[str, str], knobs: Knobs, timeout_s: float) -> None:
        state = {KNOBS_KEY + encode(knobs).decode().strip(): 0}
        url = f"http://{spec.listen.reachable()}{knob_route.PATH}"
        try:
            taken = network.post_json(url, state, env[knob_route.KEY_VARIABLE], timeout_s)
        except OSError as error:
            raise LaunchError(f"the engine did not take the knobs: {error}") from error
        if not all(taken):  # a refusal comes as HTTP 200
            raise LaunchError("the engine refused the knobs; `tidegate logs` says why")


def _is_one_world(layout: Layout) -> bool:
    """Each data-parallel group has its own process group, and finds a port for it only if given no rendezvous."""
    return layout.grid[0] == 1


def _attention_groups(engine_args: Sequence[str]) -> int:
    return number_of(_ATTENTION_DP, engine_args, 1)
