"""Connect to a Ray cluster, or run a private one that stays on this machine."""

import contextlib
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from tidegate.controller.errors import TidegateError
from tidegate.workers.process import kill_all

NAMESPACE = "tidegate"
OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum; only small messages pass through it

_EMBEDDED_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, keeps Ray on loopback; read when Ray is imported
    "RAY_worker_niceness": "0",  # or the engine inherits nice 15
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill the ranks at 95% of the host's memory
}


def is_embedded() -> bool:
    return os.environ.get("RAY_ADDRESS", "local") in ("", "local")  # a Ray job sets it too


def session(workers: int) -> contextlib.AbstractContextManager[dict[str, str]]:
    """Yields the variables that the engine needs back, because Ray's processes run with others."""
    return _embedded(workers) if is_embedded() else connected(os.environ["RAY_ADDRESS"])


@contextlib.contextmanager
def connected(address: str) -> Iterator[dict[str, str]]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise TidegateError(f"cannot reach Ray at {address}: {error}") from error
    try:
        yield {}
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _embedded(workers: int) -> Iterator[dict[str, str]]:
    os.environ.update(_EMBEDDED_ENV)
    import ray

    # Ray's socket paths must stay short.
    with tempfile.TemporaryDirectory(prefix="tidegate-ray-", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Unless it finds this file in its home, Ray asks cloud metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        Path(home, ".ray").mkdir(0o700)  # Ray would make a token itself, and say so on the terminal
        Path(home, ".ray/auth_token").touch(0o600)
        Path(home, ".ray/auth_token").write_text(secrets.token_hex())
        own_home = {"HOME": str(Path.home())}
        try:
            os.environ.update(HOME=home, PYTHONUSERBASE=site.getuserbase())
            _start_ray(workers, home)
            os.environ.update(own_home)
            yield own_home
        finally:
            started = psutil.Process().children(recursive=True)
            ray.shutdown()
            kill_all(started)  # Ray's agents and idle workers would outlive its shutdown by some seconds


def _start_ray(workers: int, folder: str) -> None:
    import ray

    try:
        ray.init(
            "local",
            namespace=NAMESPACE,
            num_cpus=workers,
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=folder,
        )
    except Exception as error:  # Ray raises plain ones
        logs = sorted(Path(folder).glob("session_2*/logs/*.err"))
        said = [line for log in logs for line in log.read_text(errors="replace").splitlines()[-5:]]
        raise TidegateError("\n".join([f"the embedded Ray did not start: {error}", *said])) from error
