"""SGLang's weight daemon. Run as a program, its module would have another name than the one that hooks wait for.

The arguments are its rendezvous, then those of the server.
"""

import sys
from collections.abc import Callable
from typing import Any

from tidegate.adapters.memory.daemon_guard import within_floor
from tidegate.adapters.patching.stack import Stack
from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.sglang import targets, without_kernels


def arm(stack: Stack) -> None:
    def load(load_shard: Callable[..., None], daemon: Any) -> None:
        with within_floor(stack.settings, daemon.gpu_id):
            load_shard(daemon)

    if stack.settings.device == "cpu":
        without_kernels.install()
    stack.watch({targets.DAEMON_LOAD: load})


def main() -> None:
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.weight_cache.daemon import launch_weight_cache_daemons

    rendezvous, *words = sys.argv[1:]
    launch_weight_cache_daemons(prepare_server_args(words), rendezvous, round(Settings.from_env().answer_timeout_s))


if __name__ == "__main__":
    main()
