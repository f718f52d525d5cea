"""`models` on hosts."""

import dataclasses

import pytest

from tests.unit.controller.processes.hosts.test_request import request
from tidegate.controller.config.loading import parse_config, parse_entries
from tidegate.controller.errors import Refusal
from tidegate.controller.processes.hosts.fitting import fit_to_hosts, spread
from tidegate.controller.processes.hosts.orders import Orders

SPARKS = Orders(
    *("team", "", ["198.51.100.1", "198.51.100.2"], [], ["/home/a", "/home/b"], 1, 2, ""),
    other_names=[["spark1", "172.17.0.1", "192.0.2.1"], ["spark2", "172.17.0.1", "192.0.2.2"]],
    fewest_gpus=1,
)


def fitted(*models, orders=SPARKS, **keys):
    document, _ = fit_to_hosts(spread({**keys, "models": list(models)}, 2), "/home/me", orders)
    return parse_config(document), [config for _, config in parse_entries(document)]


@pytest.mark.parametrize(
    ("keys", "gpus", "nodes"),
    [
        ({}, 1, 1),
        ({"parallel": {"tp": 2}}, 1, 2),
        ({"parallel": {"tp": 2}}, 8, 1),
        ({"parallel": {"tp": 2}}, 0, 1),
        ({"parallel": {"tp": 2, "nodes": 2}}, 8, 2),
        ({"parallel": {"tp": 2}, "placement": [{}, {}]}, 8, 2),
        ({"replicas": 2, "placement": [{}, {}]}, 1, 1),
    ],
)
def test_a_model_takes_the_fewest_hosts_that_hold_it_unless_it_says(keys, gpus, nodes):
    _, (config,) = fitted({"model": "m", **keys}, orders=dataclasses.replace(SPARKS, fewest_gpus=gpus))
    assert config.parallel.nodes == nodes


@pytest.mark.parametrize("name", ["spark2", "192.0.2.2"])
def test_placement_takes_any_name_of_a_host(name):
    _, (config,) = fitted({"model": "m", "placement": [{"address": name, "env": {"A": "$${1}"}}]})
    assert [(node.address, node.env) for node in config.placement] == [("198.51.100.2", {"A": "${1}"})]


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"placement": [{"address": "spark3"}]}, r"models\[m\].placement\[0\]: spark3 is none of the hosts"),
        ({"placement": [{"address": "172.17.0.1"}]}, "172.17.0.1 is none of the hosts"),
        ({"parallel": {"tp": 4, "nodes": 4}}, r"models\[m\]: --hosts names 2 hosts, and this model has 4 nodes"),
    ],
)
def test_a_model_that_has_no_hosts_is_refused(keys, problem):
    with pytest.raises(Refusal, match=problem):
        fitted({"model": "m", **keys})


def test_defaults_stay_in_force_and_paths_move_to_the_hosts_homes():
    orders = dataclasses.replace(SPARKS, foreign_home="/home/me", found_pythons={"sglang": "python3"})
    keys = {"name": "team", "state_dir": "/home/me/state", "env": {"HF_HOME": "/home/me/hf", "KEY": "$${a}"}}
    own = {"model": "b", "python": "/opt/python", "env": {"KEY": None}, "placement": [{"address": "spark2"}]}
    deployment, (first, second) = fitted({"model": "/home/me/a"}, own, orders=orders, **keys)
    assert (deployment.name, deployment.state_dir) == ("team", "~/state")
    assert (first.model, first.python, first.env) == ("~/a", "python3", {"HF_HOME": "/home/a/hf", "KEY": "${a}"})
    assert (second.python, second.env | second.placement[0].env) == ("/opt/python", {"HF_HOME": "/home/b/hf"})


def test_each_entry_and_its_adapters_count_as_the_config(tmp_path):
    def asked(**keys):
        return request(tmp_path, model=None, models=[{"model": "/m/a", **keys}])

    (tmp_path / "hook.py").write_text("def install(module): ...")
    document, files = asked(adapters=[{"file": "hook.py", "module": "m"}]).with_files("/run")
    assert [document["models"][0]["adapters"][0]["file"]] == [f"/run/{name}" for name in files]
    assert asked().digest() == asked().digest() != asked(max_context_tokens=4096).digest()
