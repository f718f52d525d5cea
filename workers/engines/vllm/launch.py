"""vLLM's command line, its environment, and the way to its scheduler."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tidegate.adapters.access import keys
from tidegate.adapters.protocol.levers import SCHEDULING, Lever, Levers, sizes_cache
from tidegate.adapters.protocol.link import Link
from tidegate.adapters.protocol.messages import Knobs
from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.vllm import builds
from tidegate.adapters.vllm.ceiling import PLACEHOLDER_BYTES
from tidegate.adapters.vllm.disk.limits import TRANSFER_CONFIG
from tidegate.adapters.vllm.targets import API_KEY_VARIABLE
from tidegate.workers.engines.base import OWN_FRACTION, OWN_TLS, Engine, InstallStep
from tidegate.workers.engines.flags import Options, above_one, command_line, has_any, without
from tidegate.workers.engines.model import ModelShape
from tidegate.workers.engines.vllm.layout import objections
from tidegate.workers.spec import LaunchError, LaunchSpec, Layout

VLLM = "vllm==0.35.0"

_SIZES_KV = "it sizes the KV cache; to pin the size, set `memory.kv`"
_DP_PLACEMENT = "rank start-rank size-local address rpc-port backend hybrid-lb external-lb multi-port-external-lb"
_TP = "--tensor-parallel-size -tp"
_DCP = "--decode-context-parallel-size -dcp"
_PP = "--pipeline-parallel-size -pp"
_DP = "--data-parallel-size -dp"
_PCP = "--prefill-context-parallel-size -pcp"
_PLACES_DP = "it places the data-parallel groups behind one endpoint itself; set `parallel.dp` and `parallel.nodes`"
_RESERVED_FLAGS = {
    "--model": "set `model`",
    _TP: "set `parallel.tp`",
    _DCP: "set `parallel.dcp`",
    "--nnodes -n --node-rank -r --master-addr --master-port --headless": "set `parallel.nodes`",
    "--host --port --uds": "set `listen`",
    "--max-model-len": "set `max_context_tokens`",
    "--max-num-batched-tokens --max-num-scheduled-tokens --no-enable-chunked-prefill": "set `prefill.max_chunk_tokens`",
    _PP: "set `parallel.pp`",
    _DP: "set `parallel.dp`",
    _PCP: "it cannot place the ranks of prefill-context parallelism",
    " ".join(f"--data-parallel-{name}" for name in _DP_PLACEMENT.split()): _PLACES_DP,
    "-dpn -dpr -dpl -dpa -dpp -dpb -dph -dpe -dpm": _PLACES_DP,
    "--grpc": "it needs the engine's HTTP routes",
    "--distributed-executor-backend": "it starts the ranks itself",
    "--ssl-keyfile --ssl-certfile": OWN_TLS,
    "--config": "it cannot check a second config file; list the flags in `engine_args`",
}
_FRACTION = "--gpu-memory-utilization --device-memory-utilization"
_SIZING_FLAGS = {
    _FRACTION: OWN_FRACTION,
    "--scheduler-cls": "it sizes each step of vLLM's own scheduler",
    "--kv-cache-memory-bytes --num-gpu-blocks-override": _SIZES_KV,
}
_SIZING_ENV = {
    "VLLM_CPU_KVCACHE_SPACE": _SIZES_KV,
    "VLLM_ENABLE_STARTUP_PLAN": _SIZES_KV,
    "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": "set `prefill.max_logits_bytes`",
}
_SCHEDULING_FLAGS: dict[str, Levers] = {
    "--long-prefill-token-threshold": (Lever.PAUSES,),
    "--prefill-schedule-interval": (Lever.SHARING,),
    "--scheduling-policy=fcfs --cache-aware-admission-window": (Lever.ORDERING,),
    "--scheduler-cls": SCHEDULING,
}

_NOT_WITH_DISK = {
    "--kv-transfer-config": "it is vLLM's KV connector itself",
    "--kv-offloading-size": "it is vLLM's KV connector itself",
    "--no-enable-prefix-caching": "it extends the prefix cache",
    "--enable-sleep-mode": "a sleep takes the cache's memory away under its transfers",
    "--scheduler-cls": "it relies on how vLLM's own scheduler treats a failed load",
}

_CPU_DEFAULTS = {
    "--dtype": "float32",
    "--enforce-eager": True,
}
_FLAGS_THAT_MOVE_WEIGHTS = {
    "--enable-eplb": "expert rebalancing",
    "--enable-sleep-mode": "sleep mode",
    "--cpu-offload-gb --offload-group-size": "offloading to the host",
    "--weight-transfer-config": "updates of the weights",
}
_SERVER_FLAGS = """
    --api-key --served-model-name --allowed-origins --allowed-methods --allowed-headers --allow-credentials
    --chat-template --chat-template-content-format --default-chat-template-kwargs --trust-request-chat-template
    --enable-auto-tool-choice --tool-call-parser --tool-parser-plugin --exclude-tools-when-tool-choice-none
    --reasoning-parser --reasoning-parser-plugin --response-role
    --enable-prompt-tokens-details --enable-force-include-usage --enable-request-id-headers
    --enable-log-requests --enable-log-outputs --max-log-len --uvicorn-log-level --disable-uvicorn-access-log
"""


class Vllm(Engine):
    name = "vllm"
    ready_paths = ("/health",)
    rank_tag = re.compile(r"\S*\(Worker\w*")
    kv_pin_unit = "bytes"
    reserved_flags = _RESERVED_FLAGS
    not_with_disk = _NOT_WITH_DISK
    sizing_flags = _SIZING_FLAGS
    scheduling_flags = _SCHEDULING_FLAGS
    sizing_env = _SIZING_ENV
    address_variable = "VLLM_HOST_IP"
    api_key_variable = API_KEY_VARIABLE
    requests_flag = "--max-num-seqs"
    fraction_flag = _FRACTION
    usual_chunk_tokens = 8192
    logits_bytes = 512 << 20
    takes_unbounded_logits = False  # its start-up profile allocates the whole budget
    server_flags = _SERVER_FLAGS
    flags_that_move_weights = _FLAGS_THAT_MOVE_WEIGHTS

    def install_steps(self, device: str) -> Sequence[InstallStep]:
        if device == "cpu":
            raise LaunchError(
                "vLLM's official wheel needs a GPU; on a CPU, use SGLang or set `python:` to your own build"
            )
        return (InstallStep("vLLM with PyTorch and its CUDA kernels (several GB)", (VLLM,)),)

    def layout_flags(self, layout: Layout) -> Mapping[str, object]:
        return {
            _TP: layout.tp,
            _DCP: layout.dcp,
            "--nnodes -n": layout.nodes,
            _PP: layout.pp,
            _DP: layout.dp,
            _PCP: 1,
            "--distributed-executor-backend": "mp",
        }

    def objections(self, model: ModelShape, layout: Layout, options: Options) -> Iterator[str]:
        return objections(model, layout, options)

    def arguments(self, spec: LaunchSpec) -> list[str]:
        front = (
            {"--host": spec.listen.host, "--port": spec.listen.port} if spec.node_rank == 0 else {"--headless": True}
        )
        sized_for_it = sizes_cache(spec.levers)
        takes_placeholder = spec.device == "cpu" and sized_for_it and not has_any(_FRACTION, spec.engine_args)
        flags = {
            "--served-model-name": spec.served_name,
            **front,
            "--distributed-executor-backend": "mp",  # or a lone rank would live in the scheduler's process
            "--tensor-parallel-size": spec.layout.tp,
            "--decode-context-parallel-size": spec.layout.dcp,
            "--pipeline-parallel-size": above_one(spec.layout.pp),
            "--data-parallel-size": above_one(spec.layout.dp),
            "--nnodes": spec.layout.nodes,
            "--node-rank": spec.node_rank,
            "--master-addr": spec.node_addresses[0],
            "--master-port": spec.rendezvous_port,
            "--max-num-batched-tokens": spec.max_chunk_tokens,
            self.requests_flag: spec.max_requests,
            "--max-model-len": spec.context_tokens or (-1 if sized_for_it else None),
            "--kv-cache-memory-bytes": PLACEHOLDER_BYTES if takes_placeholder else None,
            "--gpu-memory-utilization": spec.fraction,
            "--shutdown-timeout": math.ceil(spec.drain_s),
            "--kv-transfer-config": json.dumps(TRANSFER_CONFIG) if spec.disk else None,
            **(_CPU_DEFAULTS if spec.device == "cpu" else {}),
        }
        words = command_line(flags, without(keys.FLAG, spec.engine_args))
        return ["-P", "-m", "vllm.entrypoints.cli.main", "serve", spec.model, *words]

    def default_env(self, spec: LaunchSpec, scratch: Path) -> dict[str, str]:
        return {
            **self.access_env(spec),
            self.address_variable: spec.node_address,  # or it looks for a route to a public address
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(spec.step_timeout_s),
            "VLLM_RPC_BASE_PATH": str(scratch),
            **({"VLLM_CPU_OMP_THREADS_BIND": "nobind"} if spec.device == "cpu" else {}),
        }

    def front_end_problem(self, env: Mapping[str, str], has_key: bool) -> str | None:
        return builds.front_end_problem(env, has_key)

    def deliver(self, spec: LaunchSpec, env: Mapping[str, str], knobs: Knobs, timeout_s: float) -> None:
        dp_ranks = (dp_rank for dp_rank, node in enumerate(spec.layout.leading_nodes) if node == spec.node_rank)
        try:
            for path in map(Settings.from_env(env).knob_socket_path, dp_ranks):
                with contextlib.closing(Link(path, timeout_s)) as link:
                    link.ask(knobs)
        except OSError as error:
            raise LaunchError(f"the engine did not take the knobs: {error}") from error
