"""A GPU that stays at a low clock under load."""

import pytest

from tests.support.samples import reading
from tests.support.watching import Watched, view
from tidegate.controller.admin import views
from tidegate.controller.admin.metrics import make_registry
from tidegate.controller.replica import clocks
from tidegate.workers.spec import GpuReading

FAST, STUCK, IDLE = GpuReading(2400, 3003, 96), GpuReading(700, 3003, 96, ("the power cap",)), GpuReading(208, 3003, 0)


def test_status_the_events_and_a_metric_name_the_node_until_it_runs_at_speed_again(monkeypatch):
    watched = Watched(monkeypatch)

    def after(seconds, *gpus):
        for _ in range(seconds):
            watched.look([view(rank, reading(20), gpus={rank: gpu}) for rank, gpu in enumerate(gpus)])
        labels = {"deployment": "chat", "node": "192.0.2.2", "rank": "1"}
        is_slow = make_registry(watched.board).get_sample_value("tidegate_gpu_slow", labels)
        return list(views.status(watched.board.snapshot).notes), is_slow

    note = (
        "the GPU of rank 1 on 192.0.2.2 runs at 700 of 3,003 MHz under load, while another runs at 2,400; "
        "its driver names the power cap"
    )
    assert after(20, FAST, STUCK) == after(600, IDLE, IDLE) == ([], 0)
    assert after(10, FAST, STUCK) == after(600, IDLE, IDLE) == ([note], 1)
    assert after(1, FAST, FAST) == ([], 0)
    recovery = "the GPU of rank 1 on 192.0.2.2 runs at speed again"
    assert [event.message for event in watched.board.events.all()] == [note, recovery]


@pytest.mark.parametrize(
    ("gpus_at", "slow_ranks"),
    [
        (lambda second: [STUCK], [0]),
        (lambda second: [STUCK, STUCK], [0, 1]),
        (lambda second: [FAST, GpuReading(1400, 3003, 96)], [1]),
        (lambda second: [FAST if second % 5 else IDLE, GpuReading(1400, 3003, 96)], [1]),
        (lambda second: [GpuReading(1400, 3003, 96)] * 2, []),
        (lambda second: [FAST, GpuReading(1410, 1410, 96)], []),
        (lambda second: [FAST, IDLE], []),
        (lambda second: [FAST, STUCK if second % 20 else FAST], []),
        (lambda second: [FAST, GpuReading(700, None, None)], []),
    ],
    ids=["alone", "all", "behind", "behind one that pauses", "all capped", "another model", "idle", "dips", "unknown"],
)
def test_only_a_lasting_low_clock_under_load_counts(gpus_at, slow_ranks):
    state = clocks.Clocks(0)
    for second in range(200):
        state = clocks.judge(state, second, dict(enumerate(gpus_at(second))))
    assert sorted(state.slow_gpus) == slow_ranks
