"""Run by an engine's interpreter: the scan of keys, on a GPU or in Triton's interpreter."""

import torch

from tests.support.in_engine.cases import report
from tidegate.adapters.nans import keys
from tidegate.adapters.nans.keys import Batch, KeyScan, Layout

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BLOCKS, HEADS, HEAD_SIZE, BLOCK_TOKENS = 12, 2, 24, 16
TABLE = [[3, 7, 1, 9], [5, 2, 11, 0]]
LENGTHS = [60, 41]
LONG_CONTEXT = 10**6  # the step's slivers are then at their sparsest
if DEVICE == "cpu":  # the interpreter runs one program after another
    keys.PROGRAMS, keys.LAYERS_PER_LOAD, keys.SLIVERS_PER_LOAD = 2, 2, 64


class Cache:
    """Three layers with keys beside values, as vLLM lays them out. All values are NaN, and so is block 0."""

    def __init__(self, dtype=torch.bfloat16, entry_map=None, **layout):
        shape = (BLOCKS, HEADS, BLOCK_TOKENS, 2 * HEAD_SIZE)
        self.layers = []
        for _ in range(3):
            numbers = torch.randn(shape, device=DEVICE).sign() * torch.finfo(dtype).max
            numbers[..., HEAD_SIZE:] = numbers[0] = float("nan")
            self.layers.append(numbers.to(dtype).transpose(1, 2)[..., :HEAD_SIZE])
        self.scan = KeyScan(self.layers, Layout(BLOCK_TOKENS, **layout), entry_map)

    def damage(self, request, token, head=slice(None), number=slice(None), value="nan"):
        block, place = TABLE[request][token // BLOCK_TOKENS], token % BLOCK_TOKENS
        self.layers[2][block, place, head, number] = torch.tensor(float(value)).to(self.layers[2].dtype)
        return self

    def marked(self, starting=(), total_tokens=LONG_CONTEXT, drafts=0, new=0, lengths=LENGTHS, table_rows=None):
        table, lengths, rows = (torch.tensor(numbers, device=DEVICE) for numbers in (TABLE, lengths, [2, 0]))
        table_rows = table_rows and torch.tensor(table_rows, device=DEVICE)
        marks = torch.zeros(3, 2, device=DEVICE)
        self.scan.mark(Batch(table.int(), table_rows, lengths, drafts, new, total_tokens, starting), marks, rows)
        assert not marks[1].any() and not marks[:, 1].any()
        return marks[rows, 0].isnan().nonzero().flatten().tolist()


def one_number_is_found_before_the_first_token_in_every_type():
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2):
        cache = Cache(dtype)
        assert cache.marked(starting=[0, 1]) == [], dtype
        assert cache.damage(1, 40, 1, 23).marked(starting=[0, 1]) == [1], dtype
    assert Cache().damage(0, 0, 0, 0, "-inf").marked(starting=[0]) == [0]


def a_whole_block_is_found_by_every_step():
    cache = Cache()
    for token in range(16, 32):
        cache.damage(0, token)
    assert all(cache.marked() == [0] for _ in range(20))


def a_token_is_found_at_once_in_a_short_context_and_within_16_steps_in_a_long_one():
    cache = Cache().damage(1, 21)
    assert all(cache.marked(total_tokens=sum(LENGTHS)) == [1] for _ in range(3))
    assert [cache.marked() for _ in range(16)].count([1]) == 1


def the_steps_come_to_every_number():
    cache = Cache().damage(0, 59, 1, 23)
    assert [cache.marked() for _ in range(16 * HEADS * 2)].count([0]) == 1


def one_number_of_a_new_token_is_found_in_its_step():
    assert Cache().damage(0, 59, 1, 23).damage(1, 39, 1, 23).marked(new=1) == [0]
    assert Cache().damage(0, 58, 1, 23).damage(1, 36, 1, 23).marked(drafts=2, new=3) == [1]
    assert Cache().marked(new=3, lengths=[1, 0]) == []


def a_window_may_have_a_pool_of_its_own():
    entry_map = torch.zeros(BLOCKS, dtype=torch.int64, device=DEVICE)
    entry_map[TABLE[1][2]] = TABLE[0][0]
    assert Cache(entry_map=entry_map).damage(1, 33).marked(starting=[0, 1]) == []
    assert Cache(entry_map=entry_map).damage(0, 1).marked(starting=[0, 1]) == [1]


def what_the_request_has_not_written_is_not_read():
    assert Cache().damage(0, 60).damage(1, 41).marked(starting=[0, 1]) == []
    assert Cache().damage(0, 58).damage(1, 38).marked(starting=[0, 1], drafts=2) == [1]
    assert Cache(window_tokens=20).damage(0, 39).damage(1, 21).marked(starting=[0, 1]) == [1]
    assert Cache(shards=2).damage(0, 16).damage(1, 15).marked(starting=[0, 1]) == [1]
    assert Cache().marked(starting=[0, 1], lengths=[0, 64]) == []


def a_request_may_have_any_row_of_the_table():
    assert Cache().damage(1, 5).marked(starting=[0, 1], lengths=[41, 60], table_rows=[1, 0]) == [0]


CASES = (
    one_number_is_found_before_the_first_token_in_every_type,
    a_whole_block_is_found_by_every_step,
    a_token_is_found_at_once_in_a_short_context_and_within_16_steps_in_a_long_one,
    the_steps_come_to_every_number,
    one_number_of_a_new_token_is_found_in_its_step,
    a_window_may_have_a_pool_of_its_own,
    what_the_request_has_not_written_is_not_read,
    a_request_may_have_any_row_of_the_table,
)

if __name__ == "__main__":
    report(CASES)
