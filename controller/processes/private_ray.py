"""A Ray that stays on this machine. It has a process of its own, so that it outlives a controller's crash."""

import fcntl
import logging
import os
import tempfile
from pathlib import Path

import psutil
import ray

from tidegate.controller.processes.family import Family
from tidegate.controller.processes.lean_ray import OBJECT_STORE_BYTES, quiet_home
from tidegate.controller.state.run_folder import RunFolder
from tidegate.workers.runtimes.process import kill_all


def main(family: Family, workers: int) -> None:
    fcntl.flock(os.open(family.folder / "ray.lock", os.O_WRONLY), fcntl.LOCK_SH)  # until this process has ended
    # Ray's socket paths must stay short.
    with tempfile.TemporaryDirectory(prefix="tidegate-ray-", dir="/tmp", ignore_cleanup_errors=True) as home:
        os.environ.update(quiet_home(Path(home)))
        try:
            # Ray opens its own folder to every user, so that lies within the private one.
            RunFolder(family.folder).write("ray", _start(workers, f"{home}/ray"))
            family.await_parents_end()
        finally:
            started = psutil.Process().children(recursive=True)
            ray.shutdown()
            kill_all(started)  # Ray's agents and idle workers would outlive its shutdown by some seconds


def _start(workers: int, folder: str) -> dict[str, str]:
    try:
        ray.init(
            "local",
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
        return {"error": "\n".join([str(error), *said])}
    return {"address": str(ray.get_runtime_context().gcs_address)}


if __name__ == "__main__":
    own_family, (count,) = Family.from_arguments()
    main(own_family, int(count))
    os._exit(0)
