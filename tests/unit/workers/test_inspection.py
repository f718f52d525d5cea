"""What a node finds out about itself before a launch."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.samples import GIB, launch_spec
from tests.support.sysfs import add_rdma_port
from tidegate.workers.engines import compile_jobs, environments
from tidegate.workers.inspection import inspect_node, unreachable
from tidegate.workers.launch import engine_env
from tidegate.workers.node import network
from tidegate.workers.spec import Address, ContainerSpec, Layout


def test_a_node_lists_all_its_problems_at_once(model_folder, tmp_path):
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (model_folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (model_folder / "one.safetensors").write_text("weights")
    with network.listen_on(Address("127.0.0.1", 0)) as taken:
        listen, log = Address(*taken.getsockname()), model_folder / "config.json/log"
        spec = launch_spec(model=str(model_folder), python=sys.executable, listen=listen, log_path=str(log))
        problems = "\n".join(inspect_node(spec, os.environ).problems)
        assert unreachable([listen]) == {}
    for message in ("has no sglang installed", "lacks 1 of its 2 shards, first two", "cannot serve on", "cannot write"):
        assert message in problems
    assert "refused" in unreachable([listen])["127.0.0.1"]


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("{folder}", (), "has no weights"),
        ("{folder}", ("--load-format=dummy",), None),
        ("{folder}/gone", (), "config.json: No such file"),
        ("some/model", (), "HF_HUB_OFFLINE is set"),
    ],
)
def test_the_models_files(model, arguments, message, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(environments, "find_python", lambda *_: Path(sys.executable))
    spec = launch_spec(model=model.format(folder=model_folder), engine_args=arguments, log_path=str(tmp_path / "log"))
    env = {"HF_HUB_OFFLINE": "1", "HOME": str(tmp_path)}
    problems = [problem for problem in inspect_node(spec, env).problems if problem.startswith("model")]
    assert message in problems[0] if message else not problems


@pytest.mark.parametrize(
    ("arguments", "size"), [((), 700), (("--quantization=fp8",), None), (("--load-format=auto",), None)]
)
def test_the_weights_size_counts_each_shard_once_and_is_unknown_if_the_engine_changes_it(arguments, size, model_folder):
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors", "c": "two.safetensors"}}
    (model_folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for name, length in (("one", 300), ("two", 400), ("consolidated", 700)):
        (model_folder / f"{name}.safetensors").write_bytes(bytes(length))
    spec = launch_spec(model=str(model_folder), engine_args=arguments, log_path=str(model_folder / "log"))
    assert inspect_node(spec, os.environ).weights_bytes == size


@pytest.fixture
def spark(model_folder, tmp_path):
    """Inspects one of two emulated DGX Sparks, with its own /proc and /sys and a stand-in for CUDA's answer."""
    (root := tmp_path / "root/proc/driver/nvidia").mkdir(parents=True)
    (root.parents[1] / "meminfo").write_text(f"MemTotal: {121 << 20} kB\nMemAvailable: {115 << 20} kB\nMemFree: 9 kB\n")
    add_rdma_port(tmp_path / "root/sys/class", "roce0", "eth0", gids=["fe80::1"])
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sitecustomize.py").write_text(
        "import os\ntry:\n from tidegate.workers.node import devices\nexcept ImportError: pass\n"
        "else: devices.gpus = lambda env: devices.Gpus(1, os.environ['INTEGRATED'] == '1')"
    )

    def inspected(weights_gib=1, parameters="", env=None, **changes):
        (root / "params").write_text(f"EnableMSI: 1\n{parameters}\n")
        with (model_folder / "model.safetensors").open("wb") as sparse:
            sparse.truncate(weights_gib * GIB)
        places = {"model": str(model_folder), "python": sys.executable, "log_path": str(tmp_path / "log")}
        cluster = {"device": "cuda", "layout": Layout(2, nodes=2), "node_addresses": ("192.0.2.1", "192.0.2.2")}
        env = {"PYTHONPATH": str(tmp_path), "INTEGRATED": "1", "HOME": str(tmp_path), **(env or {})}
        return inspect_node(launch_spec(**places | cluster | changes), env, root=tmp_path / "root")

    return inspected


def test_a_driver_that_pools_an_integrated_gpus_freed_memory_is_refused_with_the_remedy(spark):
    (problem,) = spark(parameters="EnableSystemMemoryPools: 529").problems
    assert "options nvidia NVreg_EnableSystemMemoryPools=0" in problem
    assert spark(parameters="EnableSystemMemoryPools: 0").problems == spark().problems == ()
    assert spark(parameters="EnableSystemMemoryPools: 529", env={"INTEGRATED": "0"}).problems == ()


def test_nccls_settings_are_checked_wherever_they_come_from_if_the_launch_spans_hosts(spark, tmp_path):
    assert "NCCL_IB_GID_INDEX is 99" in spark(env={"NCCL_IB_GID_INDEX": "99"}).problems[0]
    (tmp_path / ".nccl.conf").write_text("NCCL_IB_HCA=mlx5_0\n")
    assert "NCCL_IB_HCA is mlx5_0" in spark().problems[0]
    assert spark(node_addresses=("192.0.2.1",) * 2).problems == ()


def test_compilers_get_what_is_left_of_unified_memory_after_the_weights_and_the_floor(spark):
    def bounds(**changes):
        resources = spark(**changes).compilers
        return compile_jobs.Resources(resources.available_bytes, 20, resources.inherited).bounds(6 * GIB)

    expected = {"MAX_JOBS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "19"}
    assert (
        bounds(weights_gib=180) == bounds(weights_gib=180, engine_args=("--load-format=fastsafetensors",)) == expected
    )
    assert bounds(weights_gib=0, engine_args=("--load-format=dummy",))["MAX_JOBS"] == "1"
    assert bounds(weights_gib=180, env={"INTEGRATED": "0"}) == {"MAX_JOBS": "13"}
    assert "MAX_JOBS" not in bounds(weights_gib=180, env={"MAX_JOBS": "1"})
    assert compile_jobs.Resources(1000 * GIB, 20, {}).bounds(GIB) == {}


def test_the_nodes_bound_on_compilers_reaches_a_container(monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "3")
    assert engine_env(launch_spec(container=ContainerSpec("engine:1")))["MAX_JOBS"] == "3"
