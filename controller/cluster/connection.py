"""Connect to Ray, which is imported only then."""

import contextlib
import logging
import os
from collections.abc import Iterator

from tidegate.controller.errors import TidegateError

NAMESPACE = "tidegate"


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # of the calls that nobody waits for
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a thread that outlives the connection would start a Ray
    import ray

    try:
        ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:  # such as another version
        raise TidegateError(f"cannot reach Ray at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
