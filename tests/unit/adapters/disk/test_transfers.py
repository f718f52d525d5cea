"""A rank's threads with real files. A list of bytes stands in for the KV cache."""

import threading

import pytest

from tests.support.serve import eventually
from tidegate.adapters.disk import block_file
from tidegate.adapters.disk.folder import Folder
from tidegate.adapters.disk.orders import Fault
from tidegate.adapters.disk.pace import WINDOW_S, Pace
from tidegate.adapters.disk.transfers import SPARE_BUFFERS, Run, Transfers
from tidegate.adapters.protocol.settings import DiskSettings

SLOT_BYTES = block_file.size_bytes(1)
NAN = 255


class Cache:
    """Each block is one byte, and a buffer holds two."""

    block_bytes, buffer_bytes = (1,), 2 * SLOT_BYTES

    def __init__(self):
        self.blocks = list(range(100))

    def mark(self):
        return lambda: None

    def copy_out(self, group, blocks, buffer):
        for slot, block in enumerate(blocks):
            buffer[slot * SLOT_BYTES] = self.blocks[block]
        return all(self.blocks[block] != NAN for block in blocks)

    def copy_in(self, group, blocks, buffer):
        for slot, block in enumerate(blocks):
            self.blocks[block] = buffer[slot * SLOT_BYTES]


class Drive(Folder):
    def __init__(self, root):
        super().__init__(DiskSettings(str(root), 1 << 30, "f", (0,)), 0, "layout")
        self.answers = threading.Event()
        self.answers.set()

    def read(self, *arguments):
        self.answers.wait()
        super().read(*arguments)

    def write(self, *arguments):
        self.answers.wait()
        super().write(*arguments)


@pytest.fixture
def rank(tmp_path):
    cache, drive = Cache(), Drive(tmp_path)
    transfers = Transfers(drive, cache)
    assert not transfers.open().problem
    yield cache, drive, transfers
    drive.answers.set()


def runs(count, first_block):
    return [Run(0, [bytes([key]) for key in range(count)], range(first_block, first_block + count))]


def fault_of(transfers):
    (outcome,) = eventually(transfers.take_outcomes, every_s=0.002)
    return outcome.fault


def test_blocks_come_back_in_other_places(rank):
    cache, _, transfers = rank
    transfers.store(1, runs(9, 10))
    assert fault_of(transfers) is None
    transfers.load(2, runs(9, 50))
    assert fault_of(transfers) is None and cache.blocks[49:60] == [49, *range(10, 19), 59]


def test_blocks_that_are_reused_while_the_disk_hangs_are_saved_first(rank):
    cache, drive, transfers = rank
    for _ in range(3):  # the buffers come back
        drive.answers.clear()
        cache.blocks[:] = range(100)
        transfers.store(1, runs(2 * SPARE_BUFFERS - 2, 10))
        transfers.let_go([1])
        cache.blocks[:] = [0] * 100
        drive.answers.set()
        assert fault_of(transfers) is None
        transfers.load(2, runs(2 * SPARE_BUFFERS - 2, 10))
        assert fault_of(transfers) is None and cache.blocks[10:22] == list(range(10, 22))


def test_a_store_that_the_buffers_cannot_hold_is_dropped_at_once(rank):
    _, drive, transfers = rank
    drive.answers.clear()
    transfers.store(1, runs(40, 10))
    transfers.let_go_of_stores()
    assert [outcome.fault for outcome in transfers.take_outcomes()] == [Fault.DROPPED]


@pytest.mark.parametrize("limit", ["pace.WINDOW_S", "transfers.LOAD_TIMEOUT_S"])
def test_a_load_that_hangs_is_given_up_and_never_touches_the_cache(rank, monkeypatch, limit):
    cache, drive, transfers = rank
    transfers.store(1, runs(4, 10))
    assert fault_of(transfers) is None
    monkeypatch.setattr("tidegate.adapters.disk.pace.WINDOW_S", 3600)
    monkeypatch.setattr(f"tidegate.adapters.disk.{limit}", 0.05)
    drive.answers.clear()
    transfers.load(2, runs(4, 50))
    assert fault_of(transfers) == Fault.SLOW
    monkeypatch.undo()
    drive.answers.set()
    transfers.load(3, runs(4, 70))
    assert fault_of(transfers) is None and cache.blocks[50:54] == [50, 51, 52, 53]


@pytest.mark.parametrize("direction", ["load", "store"])
def test_a_long_step_does_not_pass_for_a_slow_disk(rank, monkeypatch, direction):
    cache, _, transfers = rank
    transfers.store(1, runs(2, 10))
    assert fault_of(transfers) is None
    now, is_waiting, is_step_over = [0], threading.Event(), threading.Event()
    for name in ("_read_pace", "_write_pace"):
        monkeypatch.setattr(transfers, name, Pace(1 << 20, lambda: now[0]))

    def await_step():
        is_waiting.set()
        is_step_over.wait()

    cache.mark = lambda: await_step
    getattr(transfers, direction)(2, runs(2, 50))
    assert is_waiting.wait(10)
    now[0] += 5 * WINDOW_S
    outcomes = transfers.take_outcomes()
    is_step_over.set()
    assert outcomes == [] and fault_of(transfers) is None


def test_a_missing_file_fails_the_load_once(rank):
    _, _, transfers = rank
    transfers.load(1, runs(20, 10))
    assert fault_of(transfers) == Fault.DISK and transfers.take_outcomes() == []


def test_a_block_with_nan_is_not_written(rank):
    cache, drive, transfers = rank
    cache.blocks[11] = NAN
    transfers.store(1, runs(4, 10))
    assert fault_of(transfers) == Fault.NAN and not list(drive.path.iterdir())


def test_a_folder_that_cannot_be_opened_says_why(tmp_path):
    assert "No such file" in Transfers(Drive(tmp_path / "gone"), Cache()).open().problem
