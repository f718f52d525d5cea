"""Which of the deployment's GPUs each model runs on."""

import pytest

from tidegate.controller.cluster.launcher import Launcher
from tidegate.controller.cluster.seating import HOST_MEMORY, Seating, Wish, places_of
from tidegate.controller.config.resolved import examine_document
from tidegate.controller.errors import Refusal
from tidegate.controller.processes.reserving import seat_the_bound
from tidegate.controller.state.checkpoint import Devices, Seats

TWO_NODES = Seats((Devices("a", ("0", "1")), Devices("b", ("4", "5"))))


def taken(seating, number, *wishes):
    return ["".join(place) for place in places_of(seating.take(number, wishes))]


def test_models_share_gpus_only_once_none_is_free():
    seating = Seating(TWO_NODES)
    seats = [taken(seating, 1000 * model, Wish(gpus)) for model, gpus in enumerate([1, 2, 1, 1, 2], 1)]
    assert seats == [["a0"], ["b4", "b5"], ["a1"], ["a0"], ["b4", "b5"]]


def test_a_replica_keeps_its_seat_until_that_no_longer_suits_it():
    kept = []
    seating = Seating(TWO_NODES, kept.append)
    assert [taken(seating, number, Wish(1)) for number in (1000, 2000)] == [["a0"], ["a1"]]
    seating.leave(1000)
    seating = Seating(kept[-1])
    assert taken(seating, 2000, Wish(1)) == ["a1"] and taken(seating, 2000, Wish(1, "b")) == ["b4"]
    assert taken(seating, 2000, Wish(1, ids=("1",))) == ["a1"]


def test_the_replicas_and_the_workers_of_one_model_never_share_a_gpu():
    seating = Seating(TWO_NODES)
    assert taken(seating, 1000, Wish(2), Wish(2)) == ["a0", "a1", "b4", "b5"]
    with pytest.raises(Refusal, match="needs 2 GPUs on one node, beside those of the model's other workers"):
        seating.take(1001, [Wish(2), Wish(2)])


@pytest.mark.parametrize(
    ("wish", "problem"), [(Wish(4), "the deployment has 2 on a, 2 on b"), (Wish(1, "c"), "c is not among the nodes")]
)
def test_a_model_that_has_no_seat_is_told_why(wish, problem):
    with pytest.raises(Refusal, match=problem):
        Seating(TWO_NODES).take(1000, [wish])


def test_on_a_cpu_all_share_their_hosts_memory():
    seating = Seating(Seats((Devices("a", HOST_MEMORY),)))
    assert [taken(seating, number, Wish(0), Wish(0)) for number in (1000, 1001)] == [["a", "a"]] * 2


def test_the_workers_of_one_replica_go_to_different_nodes():
    seating = Seating(TWO_NODES)
    seating.take(1000, [Wish(2, "b")])
    assert taken(seating, 2000, Wish(1), Wish(1)) == ["a0", "b4"]


def test_a_model_that_names_its_gpu_is_seated_before_one_that_takes_any(tmp_path):
    (tmp_path / "config.json").write_text('{"num_attention_heads": 8}')
    container = {"image": "fork", "args": "--gpus device=0"}
    models = [
        {"name": "any", "model": str(tmp_path)},
        {"name": "bound", "model": str(tmp_path), "container": container},
    ]
    resolved, seating = examine_document({"models": models}, tmp_path), Seating(TWO_NODES)
    seat_the_bound(resolved, seating, "cuda")
    seats = [Launcher(resolved.of_replica(entry.numbers[0]), "", seating).seat("cuda") for entry in resolved.entries]
    assert [places_of(seat) for seat in seats] == [[("a", "1")], [("a", "0")]]
