"""An adapter that adds a byte to STREAM_COUNT for each selection that the streaming indexer makes, once that exists."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any


def install(module: ModuleType) -> None:
    counter = Path(os.environ["STREAM_COUNT"])

    def counted(stream: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stream)
        def run(*args: Any) -> Any:
            if counter.exists():
                with counter.open("a") as file:
                    file.write(".")
            return stream(*args)

        return run

    for kind in (module.Full, module.Publish, module.Consume):
        kind.stream = counted(kind.stream)
