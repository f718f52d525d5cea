"""What a node finds out about itself, and what the controller makes of it."""

import dataclasses
import json
import os
import sys

import pytest

from tests.support.samples import GIB, launch_spec
from tidegate.controller.node_checks import problems
from tidegate.workers import network, node
from tidegate.workers.inspection import NodeFacts, inspect_node, unreachable
from tidegate.workers.spec import Address, Layout

HOSTS = ("192.0.2.1", "192.0.2.2")
SPARK = NodeFacts((), "1.0.1", {"model.safetensors": 900}, 121 * GIB, 112 * GIB, True, None)


def judged(floor_gib=4.84, limit_gib=None, cut_off=(), **second):
    own = {"layout": Layout(2, nodes=2), "node_addresses": HOSTS, "device": "cuda"}
    specs = [launch_spec(node_rank=n, limit_bytes=limit_gib and limit_gib * GIB, **own) for n in (0, 1)]
    return problems(specs, [SPARK, dataclasses.replace(SPARK, **second)], [{}, dict(cut_off)], int(floor_gib * GIB))


def test_20_rays_memory_monitor_on_any_one_unified_node_is_an_error_with_the_setting():
    default = {"ray_kills_at_bytes": int(0.95 * 121 * GIB)}
    (problem,) = judged(**default)
    assert problem.startswith("node 192.0.2.2: the plan takes its memory to 96%, and Ray's memory monitor kills")
    assert "RAY_memory_monitor_refresh_ms=0, or raise memory.floor above 6.05 GiB" in problem
    assert judged() == judged(7, **default) == judged(limit_gib=90, **default) == judged(unified=False, **default) == []


@pytest.mark.parametrize(
    ("env", "percent"),
    [
        ({}, 95),
        ({"RAY_memory_usage_threshold": "0.99"}, 99),
        ({"RAY_min_memory_free_bytes": "2"}, 98),
        ({"RAY_memory_monitor_refresh_ms": "0"}, None),
    ],
)
def test_the_monitors_settings_are_read(env, percent, monkeypatch):
    monkeypatch.setattr(os, "environ", env)
    assert node.ray_kills_at_bytes(100) == percent


def test_nodes_that_differ_or_cannot_connect_are_all_named():
    found = judged(engine_version="1.0.0", model_files={"model.safetensors": 17}, cut_off={HOSTS[0]: "192.0.2.1:9: x"})
    assert [problem.partition(";")[0] for problem in found] == [
        "node 192.0.2.2: it has sglang 1.0.0, and 192.0.2.1 has 1.0.1",
        "node 192.0.2.2: model: model.safetensors has 17 bytes here and 900 on 192.0.2.1",
        "node 192.0.2.2: it cannot connect to 192.0.2.1:9: x",
    ]


def test_a_node_lists_all_its_problems_at_once(model_folder, tmp_path):
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (model_folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (model_folder / "one.safetensors").write_text("weights")
    with network.listen_on(Address("127.0.0.1", 0)) as taken:
        listen, log = Address(*taken.getsockname()), model_folder / "config.json/log"
        spec = launch_spec(model=str(model_folder), python=sys.executable, listen=listen, log_path=str(log))
        found = "\n".join(inspect_node(spec, os.environ).problems)
        assert unreachable([listen]) == {}
    for said in ("has no sglang installed", "lacks 1 of its 2 shards, first two", "cannot serve on", "cannot write"):
        assert said in found
    assert "refused" in unreachable([listen])["127.0.0.1"]


@pytest.mark.parametrize(
    ("model", "arguments", "said"),
    [
        ("{folder}", (), "holds no weights"),
        ("{folder}", ("--load-format=dummy",), None),
        ("{folder}/gone", (), "config.json: No such file"),
        ("some/model", (), "HF_HUB_OFFLINE is set"),
    ],
)
def test_the_models_files(model, arguments, said, model_folder, tmp_path):
    spec = launch_spec(model=model.format(folder=model_folder), engine_args=arguments, log_path=str(tmp_path / "log"))
    env = {"HF_HUB_OFFLINE": "1", "HOME": str(tmp_path)}
    found = [problem for problem in inspect_node(spec, env).problems if problem.startswith("model")]
    assert said in found[0] if said else not found


def test_25_weights_that_a_unified_node_cannot_hold_are_refused_before_they_load():
    (problem,) = judged(weights_bytes=300 * GIB)
    assert problem.startswith("node 192.0.2.2: its ranks' weights take 150.00 GiB, and it has 121.00 GiB of memory")
    assert "memory.limit is 80.00 GiB" in judged(limit_gib=80, weights_bytes=200 * GIB, unified=False)[0]
    assert judged(weights_bytes=200 * GIB) == judged(weights_bytes=300 * GIB, unified=False) == []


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
