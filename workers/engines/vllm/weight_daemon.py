"""The command lines of `vllm preload`, and of an engine that maps its weights."""

import json
from collections.abc import Mapping, Sequence

from tidegate.workers.engines.daemons import DaemonKind, DaemonPlace
from tidegate.workers.engines.flags import command_line
from tidegate.workers.node import network
from tidegate.workers.spec import LaunchSpec


class Preload(DaemonKind):
    marker = "model_executor/model_loader/weight_cache/ipc_backends/vmm_ipc.py"
    unfit_flags: Mapping[str, str] = {
        "--enable-eplb": "expert rebalancing",
        "--enable-sleep-mode": "sleep mode",
        "--cpu-offload-gb --offload-group-size": "offloading to the host",
        "--weight-transfer-config": "updates of the weights",
    }

    def arguments(self, launcher: Sequence[str], spec: LaunchSpec, place: DaemonPlace) -> list[str]:
        flags = {
            "--weight-cache-backend": "vmm_ipc",
            "--weight-cache-socket-dir": _sockets(place),
            "--weight-cache-master-port": place.ports[0],
            "--weight-cache-draft-master-port": place.ports[1],
            "--weight-cache-health-host": "127.0.0.1",
            "--weight-cache-health-port": place.health_port,
        }
        served = launcher[launcher.index("serve") :]
        return ["-P", "-m", "tidegate.adapters.vllm.weight_daemon", *command_line(flags, served)]

    def client_arguments(self, place: DaemonPlace) -> list[str]:
        options = {"socket_dir": _sockets(place), "fallback": False}  # a load from the disk would be a second copy
        return ["--load-format=ipc_cache", f"--model-loader-extra-config={json.dumps(options)}"]

    def is_ready(self, spec: LaunchSpec, place: DaemonPlace) -> bool:
        return network.answers(f"http://127.0.0.1:{place.health_port}/health", 1)


def _sockets(place: DaemonPlace) -> str:
    """The daemon makes this folder: it must belong to the engine's user, who in a container is not the worker's."""
    return str(place.folder / "w")
