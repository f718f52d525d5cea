"""vLLM's weight daemon, started from the engine's own command line: `preload` alone refuses the flags of a server.

The arguments are those of `preload`, then `serve` and its arguments.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tidegate.adapters.memory.daemon_guard import within_floor
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.patching.stack import Stack
from tidegate.adapters.vllm import targets


def arm(stack: Stack) -> None:
    def guarded(step: Callable[..., None], daemon: Any) -> None:
        targets.CUSTOM_ALL_REDUCE.load()(False)  # it runs no step, and would ignore the flag that turns this off
        with within_floor(stack.settings, daemon.device_index):
            step(daemon)

    # Its warm-up runs a step of the launch size, for which there may be no room. The ranks have their own.
    optional: Hooks = {targets.DAEMON_WARM_UP: lambda warm_up, daemon: None, targets.DAEMON_MISMATCHES: _mismatches}
    stack.watch({targets.DAEMON_LOAD: guarded}, {**optional, targets.DAEMON_EXPORT: guarded})


def _mismatches(compare: Callable[..., list[str]], *keys: Any) -> list[str]:
    """Both have one command line, but a DeepSeek model renames the cache's type before its draft asks for weights."""
    return [field for field in compare(*keys) if field != "kv_cache_dtype"]


def parse(words: list[str]) -> argparse.Namespace:
    from vllm.entrypoints.cli.preload import PreloadSubcommand
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    split = words.index("serve")
    commands = parser.add_subparsers()
    for command in (PreloadSubcommand(), ServeSubcommand()):
        command.subparser_init(commands)
    preload, served = parser.parse_args(["preload", *words[:split]]), parser.parse_args(words[split:])
    return argparse.Namespace(**vars(preload) | vars(served) | {"model": served.model_tag})


def main() -> None:
    from vllm.entrypoints.cli.preload import PreloadSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup

    cli_env_setup()
    options = parse(sys.argv[1:])
    sockets = Path(options.weight_cache_socket_dir)
    sockets.mkdir()
    sockets.chmod(0o777)  # so that the worker can clear it after a container's user; the folder above is private
    PreloadSubcommand.cmd(options)


if __name__ == "__main__":
    main()
