import pytest

from tidegate.controller.cluster.placement import Node, bundles, choose_device, on_nodes
from tidegate.controller.errors import Refusal
from tidegate.workers.spec import Layout

NODES = [Node(f"192.0.2.{n}", f"box-{n}", {"CPU": 64, "GPU": 8}) for n in (1, 2)]


def test_each_worker_gets_its_ranks_gpus_on_the_node_it_was_given():
    assert choose_device(NODES) == "cuda"
    assert bundles(NODES, Layout(8, nodes=2), "cuda", ["box-2", None]) == [
        {"GPU": 4, "node:192.0.2.2": 0.001},
        {"GPU": 4},
    ]


@pytest.mark.parametrize(
    ("layout", "wanted", "message"),
    [
        (Layout(17, nodes=17), [None] * 17, "needs 17 GPUs.*the cluster has 16"),
        (Layout(16), [None], "16 for each of 1 workers"),
        (Layout(8), ["box-3"], "box-3 is not in the cluster, whose nodes are 192.0.2.1, 192.0.2.2"),
        (Layout(16, nodes=2), ["box-1", "192.0.2.1"], r"placement\[1\]: 192.0.2.1 has no room"),
    ],
)
def test_what_the_cluster_lacks_is_refused_with_what_it_has(layout, wanted, message):
    with pytest.raises(Refusal, match=message):
        bundles(NODES, layout, "cuda", wanted)


def test_bundles_are_tied_to_the_nodes_of_a_running_engine_unless_they_name_one():
    free = [{"GPU": 2.0}, {"GPU": 2.0, "node:192.0.2.9": 0.001}]
    assert on_nodes(free, ["192.0.2.1", "192.0.2.2"]) == [{"GPU": 2.0, "node:192.0.2.1": 0.001}, free[1]]
    assert on_nodes(free, []) == free
