"""The command lines of SGLang's weight daemon, and of an engine that maps its weights."""

from collections.abc import Mapping, Sequence

from tidegate.workers.engines.daemons import DaemonKind, DaemonPlace
from tidegate.workers.engines.flags import command_line
from tidegate.workers.spec import Address, LaunchSpec


class WeightCache(DaemonKind):
    marker = "srt/weight_cache/vmm_driver.py"
    unfit_flags: Mapping[str, str] = {
        "--speculative-algorithm": "speculation",
        "--enable-eplb": "expert rebalancing",
        "--elastic-ep-backend": "elastic expert parallelism",
        "--enable-memory-saver": "sleep mode",
        "--cpu-offload-gb --offload-group-size": "offloading to the host",
    }

    def arguments(self, launcher: Sequence[str], spec: LaunchSpec, place: DaemonPlace) -> list[str]:
        first = Address(spec.node_addresses[0], place.ports[0])
        rendezvous = f"tcp://{first}" if spec.layout.nodes > 1 else f"file://{place.folder}/rendezvous"
        flags = {"--weight-cache-transport": "vmm_fd", "--weight-cache-timeout": round(spec.boot_timeout_s) + 60}
        served = launcher[launcher.index("sglang.launch_server") + 1 :]
        return ["-P", "-m", "tidegate.adapters.sglang.weight_daemon", rendezvous, *command_line(flags, served)]

    def client_arguments(self, place: DaemonPlace) -> list[str]:
        return ["--weight-cache-mode=client"]

    def env(self, place: DaemonPlace) -> dict[str, str]:
        path = str(place.folder).replace("{", "{{").replace("}", "}}") + "/{device_uuid}"
        return {
            "SGLANG_WEIGHT_CACHE_SOCKET_TEMPLATE": f"{path}.sock",
            "SGLANG_WEIGHT_CACHE_READY_TEMPLATE": f"{path}.ready",
        }

    def is_ready(self, spec: LaunchSpec, place: DaemonPlace) -> bool:
        return len(list(place.folder.glob("*.ready"))) == len(spec.ranks)
