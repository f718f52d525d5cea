"""A program for RAY_ADDRESS. It watches a worker that raises for a while, and leaves one as an older release would."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tidegate.controller.cluster.connection import connected
from tidegate.controller.cluster.group import Group
from tidegate.workers.spec import Layout, WorkerView


class Raising:
    errors = 1

    def call(self, method, *arguments):
        if self.errors:
            self.errors -= 1
            raise OSError(24, "Too many open files")
        return WorkerView({}, {}, (), True)


def watch_one_that_raises():
    worker = ray.remote(Raising).options(num_cpus=0).remote()
    group = Group({0: worker}, ["127.0.0.1"], Layout(), 1, reconnect=len)
    ray.get(worker.__ray_ready__.remote())
    print(group.check(len, 0).silent[0].reason)
    print("answers again" if group.check(len, 10).views else "")


def leave_an_older_one():
    """Its class refers to a module that only this program and that worker have."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "gone_since.py").touch()
        sys.path.append(folder)
        _leave(importlib.import_module("gone_since"), folder)


def _leave(module, folder):
    class Worker:
        known = module

        def stop(self):
            return True

    placement = ray.util.placement_group([{"CPU": 1}], name="older", lifetime="detached")
    there = PlacementGroupSchedulingStrategy(placement, 0)
    options = {"name": "older/worker-0", "lifetime": "detached", "runtime_env": {"env_vars": {"PYTHONPATH": folder}}}
    worker = ray.remote(Worker).options(**options, scheduling_strategy=there).remote()
    ray.get(worker.stop.remote())


if __name__ == "__main__":
    with connected(os.environ["RAY_ADDRESS"]):
        watch_one_that_raises()
        leave_an_older_one()
