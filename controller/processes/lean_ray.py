"""The settings of each Ray that Tidegate starts itself."""

import site
from pathlib import Path

OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum; only small messages pass through it
LEAN_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # or the engine inherits nice 15
    "RAY_worker_oom_score_adjustment": "0",  # or the kernel kills the engine first, whoever took the memory
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill the ranks at 95% of the host's memory
    "RAY_AUTH_MODE": "token",
}


def quiet_home(folder: Path) -> dict[str, str]:
    """Returns the variables. Unless it finds this file in its home, Ray asks cloud metadata addresses where it runs."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}
