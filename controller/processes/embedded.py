"""Find the Ray to run on: a cluster's, or a private one that stays on this machine."""

import os
import secrets
import subprocess
import time
from pathlib import Path

from tidegate.controller.errors import TidegateError
from tidegate.controller.processes.family import Family
from tidegate.controller.processes.hosts.orders import ORDERS_VARIABLE
from tidegate.controller.processes.lean_ray import LEAN_ENV
from tidegate.controller.state.run_folder import RunFolder

START_TIMEOUT_S = 300

_ENV = LEAN_ENV | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # keeps Ray on loopback; read when Ray is imported


def is_embedded() -> bool:
    return os.environ.get("RAY_ADDRESS", "local") in ("", "local")  # a Ray job sets it too


def engine_env() -> dict[str, str]:
    """The embedded Ray's processes run with another home than the engine needs."""
    return {"HOME": str(Path.home())} if is_embedded() else {}


def ray_address(family: Family, workers: int, known: str | None) -> str:
    """Starts the private one, unless an earlier controller has."""
    if not is_embedded():
        if ORDERS_VARIABLE in os.environ:  # this Ray too would end with the parent
            family.tell(ray_address=os.environ["RAY_ADDRESS"])
        return os.environ["RAY_ADDRESS"]
    run, token = RunFolder(family.folder), family.folder / "ray-token"
    os.environ.update(_ENV, RAY_AUTH_TOKEN_PATH=str(token))
    if known:
        return known
    token.write_text(secrets.token_hex())
    ray = family.start("private_ray", str(workers), stdin=subprocess.DEVNULL, start_new_session=True)
    deadline = time.monotonic() + START_TIMEOUT_S
    while run.read("ray") is None and ray.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    found: dict[str, str] = run.read("ray") or {"error": "it gave no answer"}
    if "error" in found:
        raise TidegateError(f"the embedded Ray did not start: {found['error']}")
    family.tell(ray_address=found["address"])
    return found["address"]
