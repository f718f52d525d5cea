"""How long a stream pauses after an output, in a server that is busy and in one that is not."""

import pytest

from tidegate.adapters.resuming import throttle

STEP_S = 0.01


class Server:
    """A clock, and a thread whose outputs cost `output_s` each. Tokens cost it `base_share` however they are joined."""

    def __init__(self, monkeypatch):
        self.now_s = self.cpu_s = 0.0
        monkeypatch.setattr(throttle, "time", self)
        self.throttle = throttle.Throttle()

    def monotonic(self):
        return self.now_s

    def thread_time(self):
        return self.cpu_s

    def run(self, seconds, streams, output_s=50e-6, base_share=0.0):
        """Return the pauses, and how busy the thread was at the end."""
        pauses = []
        for _ in range(round(seconds / STEP_S)):
            pauses.append(self.throttle.pause_s())
            busy = base_share + streams * output_s / max(STEP_S, pauses[-1])
            self.now_s += STEP_S
            self.cpu_s += min(1, busy) * STEP_S
        return pauses, busy


@pytest.fixture
def server(monkeypatch):
    return Server(monkeypatch)


def test_a_server_that_keeps_up_pauses_no_stream(server):
    assert set(server.run(2, streams=150)[0]) == {0}


@pytest.mark.parametrize("streams", [256, 500])
def test_a_server_that_would_fall_behind_pauses_just_enough_and_no_longer_than_it_is_busy(server, streams):
    pauses, busy = server.run(3, streams, base_share=0.2)
    assert 0.7 < busy < 0.9 and pauses[-1] < throttle.MOST_PAUSE_S
    assert server.run(0.3, streams=10)[0][-1] == 0


def test_no_load_makes_the_pause_longer_than_its_bound(server):
    assert max(server.run(3, streams=10_000)[0]) == throttle.MOST_PAUSE_S


def test_one_long_piece_of_work_pauses_streams_for_no_more_than_a_step(server):
    server.now_s = server.cpu_s = 2
    assert max(server.run(1, streams=10)[0]) <= STEP_S
