"""An engine with nothing of Tidegate in it, on the same command line."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from tests.support.serve import BOOT_TIMEOUT_S, Endpoint, eventually, require_isolation
from tidegate.controller.config.loading import parse_config
from tidegate.workers.engines import ENGINES
from tidegate.workers.node import network
from tidegate.workers.runtimes.process import EngineProcess
from tidegate.workers.spec import Address, LaunchSpec


class Stock(Endpoint):
    def __init__(self, folder: Path, plain: Mapping[str, Any], *more_args: str) -> None:
        require_isolation()
        config = parse_config(dict(plain))
        self._engine, address = ENGINES[config.engine], Address("127.0.0.1", network.free_port())
        self._address, self.listen, self.model = address, str(address), config.model
        self._scratch = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        spec = LaunchSpec(
            engine=config.engine,
            model=config.model,
            served_name=config.model,
            device=config.device or "cuda",
            layout=config.layout,
            node_rank=0,
            node_addresses=(address.host,),
            rendezvous_port=network.free_port(),
            listen=address,
            python=config.python,
            engine_args=(*config.engine_args, *more_args),
            env=config.env,
            adapters=(),
            limit_bytes=None,
            levers=(),
            max_chunk_tokens=config.launch_chunk_tokens(config.device),
            context_tokens=config.max_context_tokens,
            boot_timeout_s=BOOT_TIMEOUT_S,
            log_path=str(folder / "stock.log"),
            folder=str(folder),
        )
        env = {**self._engine.default_env(spec, Path(self._scratch.name)), **os.environ, **config.env}
        env["PATH"] = os.pathsep.join([str(Path(str(config.python)).parent), env["PATH"]])
        # Left alone, vLLM runs a lone rank in the scheduler's process, which saves it a process's imports.
        words = [word for word in self._engine.arguments(spec) if word != "--distributed-executor-backend=mp"]
        command = [str(config.python), *words]
        self.process = EngineProcess(command, {"GLOO_SOCKET_IFNAME": "lo", **env}, folder, Path(spec.log_path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self._scratch.cleanup()

    def boots(self) -> bool:
        eventually(lambda: self.process.ending() or self._engine.is_ready(self._address), BOOT_TIMEOUT_S)
        return self.process.ending() is None

    def out_of_memory(self) -> str | None:
        return next((line for line in self.process.output() if "CUDA out of memory" in line), None)
