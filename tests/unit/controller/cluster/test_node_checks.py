"""What a node finds out about itself, and what the controller makes of it."""

import dataclasses

from tests.support.samples import GIB, launch_spec
from tidegate.controller.cluster.node_checks import problems
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.spec import ContainerSpec, Image, Layout

HOSTS = ("192.0.2.1", "192.0.2.2")
SPARK = NodeFacts((), "1.0.1", {"model.safetensors": 900}, 121 * GIB, 112 * GIB, True, None)


def judged(floor_gib=4.84, limit_gib=None, cut_off=(), **second):
    shared = {"layout": Layout(2, nodes=2), "node_addresses": HOSTS, "device": "cuda"}
    specs = [launch_spec(node_rank=node, limit_bytes=limit_gib and limit_gib * GIB, **shared) for node in (0, 1)]
    return problems(specs, [SPARK, dataclasses.replace(SPARK, **second)], [{}, dict(cut_off)], int(floor_gib * GIB))


def test_rays_memory_monitor_on_any_one_unified_node_is_an_error_with_the_setting():
    default = {"ray_kills_at_bytes": int(0.95 * 121 * GIB)}
    (problem,) = judged(**default)
    assert problem.startswith("node 192.0.2.2: the plan takes its memory to 96%, and Ray's memory monitor kills")
    assert "RAY_memory_monitor_refresh_ms=0, or raise memory.floor above 6.05 GiB" in problem
    assert judged() == judged(7, **default) == judged(limit_gib=90, **default) == judged(unified=False, **default) == []


def test_nodes_that_differ_or_cannot_connect_are_all_named():
    problems = judged(
        engine_version="1.0.0", model_files={"model.safetensors": 17}, cut_off={HOSTS[0]: "192.0.2.1:9: x"}
    )
    assert [problem.partition(";")[0] for problem in problems] == [
        "node 192.0.2.2: it has sglang 1.0.0, and 192.0.2.1 has 1.0.1",
        "node 192.0.2.2: model: model.safetensors has 17 bytes here and 900 on 192.0.2.1",
        "node 192.0.2.2: it cannot connect to 192.0.2.1:9: x",
    ]


def test_weights_that_a_unified_node_cannot_hold_are_refused_before_they_load():
    (problem,) = judged(weights_bytes=300 * GIB)
    assert problem.startswith("node 192.0.2.2: its ranks' weights take 150.00 GiB, and it has 121.00 GiB of memory")
    assert "memory.limit is 80.00 GiB" in judged(limit_gib=80, weights_bytes=200 * GIB, unified=False)[0]
    assert judged(weights_bytes=200 * GIB) == judged(weights_bytes=300 * GIB, unified=False) == []


def test_images_under_one_tag_are_compared_by_their_layers_and_not_by_their_ids():
    def with_second(image):
        specs = [
            launch_spec(node_rank=node, node_addresses=HOSTS, container=ContainerSpec("fork:1")) for node in (0, 1)
        ]
        facts = [
            dataclasses.replace(SPARK, image=node_image) for node_image in (Image("1", "arm64", ("a", "b")), image)
        ]
        return problems(specs, facts, [{}, {}], GIB)

    assert with_second(Image("2", "arm64", ("a", "b"))) == with_second(Image("2", "amd64", ("c",))) == []
    for layers, difference in ((("a", "c"), "2 is c here and b"), (("a", "b", "c"), "3 is c here and absent")):
        (problem,) = with_second(Image("1", "arm64", layers))
        assert problem.startswith("node 192.0.2.2: container: fork:1 is another image than on 192.0.2.1")
        assert difference in problem


def test_weights_that_fit_only_without_cma_are_refused_with_the_remedy():
    assert judged(weights_bytes=250 * GIB) == judged(weights_bytes=200 * GIB, cma_bytes=10 * GIB) == []
    (problem,) = judged(weights_bytes=250 * GIB, cma_bytes=10 * GIB)
    assert "10.00 GiB of its 121.00 GiB as CMA" in problem and "kho=off" in problem
