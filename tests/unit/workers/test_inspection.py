"""What a node finds out about itself before a launch."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.samples import launch_spec
from tidegate.workers.engines import environments
from tidegate.workers.inspection import inspect_node, unreachable
from tidegate.workers.node import network
from tidegate.workers.spec import Address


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
def test_the_models_files(model, arguments, said, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(environments, "find_python", lambda *_: Path(sys.executable))
    spec = launch_spec(model=model.format(folder=model_folder), engine_args=arguments, log_path=str(tmp_path / "log"))
    env = {"HF_HUB_OFFLINE": "1", "HOME": str(tmp_path)}
    found = [problem for problem in inspect_node(spec, env).problems if problem.startswith("model")]
    assert said in found[0] if said else not found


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
