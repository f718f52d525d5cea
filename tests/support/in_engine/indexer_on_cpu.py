"""Run by SGLang's interpreter, with Triton's own: the streaming indexer against SGLang's real functions."""

import contextlib
import itertools
import random
import types
from unittest import mock

import torch

from tidegate.adapters.patching.hooks import AdapterError
from tidegate.adapters.sglang import without_kernels

without_kernels.install()

from tests.support.in_engine import indexer_kernels as fakes  # noqa: E402
from tests.support.in_engine import indexer_rig as rig  # noqa: E402
from tidegate.adapters.sglang.indexer import adapter  # noqa: E402

KINDS = ("full", "publish", "publish-ascending", "consume")
K, KEPT_BLOCKS, BUDGET_BYTES = 16, 10, 160_000
Tiling = rig.tiling.Tiling


def make(kind, requests, ratio=1, heads=32, seed=0, **options):
    data, kv = rig.check.operands(requests, heads, ratio, seed, rig.DEVICE)
    return rig.selection(kind, data, kv, K, KEPT_BLOCKS, **options)


def ragged(kind, seed):
    """Among the requests, one ends on a window's edge, and one has no rows, no keys, or fewer than k."""
    pick = random.Random(seed)
    ratio, heads, slots = 1 + seed % 2, pick.choice((32, 64)), pick.choice((2, 3))
    requests = [(5, pick.randrange(770, 1000) * ratio), (3, 257 * ratio), (0, 21), (1, ratio - 1), (2, K - 3), (0, 0)]
    pick.shuffle(requests)
    chosen = make(kind, requests, ratio, heads, seed)
    return rig.differences(chosen, lambda selection: selection.stream(Tiling(4, 256, slots)))


def ties(kind):
    chosen = make(kind, [(2, 600)])
    for part in chosen.kv:
        part.copy_(part[torch.arange(600) % 20])
    return rig.differences(chosen, lambda selection: selection.stream(Tiling(4, 256, 2)))


def other_block_size(kind):
    return rig.differences(make(kind, [(2, 530)], block_size=4), lambda selection: selection.stream(Tiling(4, 256, 2)))


def share_of_the_rows():
    """A rank scores its share of the rows into a longer `out`."""
    whole = make("full", [(3, 40), (4, 600), (2, 300)])
    share = rig.selections.Full(whole.data.narrow(slice(4, 8)), whole.kv, whole.data.empty_selection(K), rig.SELECTOR)
    rig.stock(whole)
    share.stream(Tiling(4, 256, 2))
    assert torch.equal(share.out[:4].sort().values, whole.out[4:8].sort().values) and (share.out[4:] == -1).all()
    return []


@contextlib.contextmanager
def watching(chosen):
    """Yields a mock that counts the streamed calls, and the peak."""
    kind = type(chosen)
    with mock.patch.object(kind, "stream", autospec=True, side_effect=kind.stream) as streamed, fakes.Peak() as peak:
        yield streamed, peak


def within_budget(kind, requests, budget_bytes, streams):
    chosen = make(kind, requests)
    rig.hooked(make(kind, [(1, 1)]), budget_bytes)  # a boot's first step
    seen = {}

    def run(selection):
        with watching(selection) as (streamed, peak):
            result = rig.hooked(selection, budget_bytes)
        seen.update(streamed=streamed.called, scratch=peak.bytes - selection.result_bytes())
        return result

    problems = rig.differences(chosen, run)
    assert seen["streamed"] == streams and budget_bytes // 4 < seen["scratch"] <= budget_bytes, seen
    return problems


def without_a_gap_for_a_tile(kind):
    """The allocator's largest gap is a quarter of what the logits take in one piece."""
    chosen, score, refused = make(kind, [(32, 1500)]), fakes._score, []

    def score_if_it_fits(*operands):
        if (logits := score(*operands)).nbytes > 32 * 1500:
            refused.append(logits.nbytes)
            raise torch.OutOfMemoryError
        return logits

    def run(selection):
        with mock.patch.object(fakes, "_score", score_if_it_fits), mock.patch.object(adapter, "LEAST_RETRIED_BYTES", 0):
            return rig.hooked(selection, 8 * BUDGET_BYTES)

    problems = rig.differences(chosen, run)
    assert refused
    return problems


def probe_sees_the_budget():
    peaks = []
    for tokens in (20, 500):
        chosen = make("publish", [(4, tokens)])
        with rig.LOGITS.filled(), fakes.Peak() as peak:
            rig.hooked(chosen, BUDGET_BYTES)
        peaks.append(peak.bytes - chosen.result_bytes())
    assert peaks[0] < BUDGET_BYTES / 2 and peaks[1] == BUDGET_BYTES, peaks
    return []


def left_to_the_engine():
    """The engine selects with no budget, as in observe mode, and where it promises ties or scores in bf16."""
    chosen = make("full", [(4, 2000)])
    assert isinstance(rig.choice(chosen, BUDGET_BYTES), Tiling)
    flashinfer = types.SimpleNamespace(is_sgl_kernel=lambda: False)
    with mock.patch.object(rig.SELECTOR, "backend", flashinfer):
        assert not chosen.can_stream()
    for budget_bytes, setting in (
        (None, contextlib.nullcontext()),
        (BUDGET_BYTES, rig.selections.envs.SGLANG_TOPK_V2_MODE.override(2)),
        (BUDGET_BYTES, mock.patch.object(rig.windows.index_logits, "index_logits_dtype", lambda: torch.bfloat16)),
    ):
        with setting, watching(chosen) as (streamed, _):
            rig.hooked(chosen, budget_bytes)
        assert not streamed.called
    return []


def faults_are_seen():
    chosen = make("publish", [(1, 5), (1, 400)])
    expected = rig.stock(chosen)
    unpicked = next(column for column in range(5, 405) if column not in expected[0][1])
    for problem, part, at, value in (
        ("other positions", 0, (1, 0), unpicked),
        ("other positions", 0, (1, 0), expected[0][1, 1]),
        ("other padding", 0, (0, 4), -1),
        ("another order", 0, (0, slice(2)), torch.tensor([1, 0])),
        ("other blocks", 1, (1, 0), 60),
        ("another order of blocks", 1, 1, expected[1][1].flip(0)),
    ):
        actual = tuple(tensor.clone() for tensor in expected)
        actual[part][at] = value
        seen = rig.check.differences(chosen, expected, actual)
        assert any(text.startswith(f"{problem} in 1 rows") for text in seen), (problem, seen)
    return []


def mismatch_stops_the_boot():
    """The engine's function has been replaced by one that scores with other weights."""

    def patched(data, kv, *, out, selector):
        data.weights.neg_()
        rig.stock(rig.selections.Full(data, kv, out, selector))
        data.weights.neg_()

    indexer = rig.StreamingIndexer(rig.LOGITS)
    indexer.admit((), True)
    rig.LOGITS.set(BUDGET_BYTES)
    try:
        indexer.hooks()[rig.digests.FULL](patched, **vars(make("full", [(1, 1)])))
    except AdapterError as error:
        assert "differs from patched: other positions" in str(error) and "TIDEGATE_STREAMING_INDEXER=0" in str(error)
        return []
    return ["it went on"]


def main():
    fakes.install(widens=True)
    rig.report("widening", rig.widening_problems, 600)
    for seed, kind in enumerate(KINDS):
        rig.report(f"{kind}: ragged", ragged, kind, seed)
        rig.report(f"{kind}: streams within the budget", within_budget, kind, [(8, 1500)], BUDGET_BYTES, True)
        rig.report(f"{kind}: stock within the budget", within_budget, kind, [(64, 900)], 2 * 330_000, False)
        rig.report(f"{kind}: without a gap for a tile", without_a_gap_for_a_tile, kind)
    for case in (probe_sees_the_budget, left_to_the_engine):
        rig.report(case.__name__, case)
    fakes.install(widens=False)
    for seed, kind in enumerate(KINDS, 5):
        rig.report(f"{kind}: ragged, in fp4", ragged, kind, seed)
    for case, kind in itertools.product((ties, other_block_size), ("publish", "consume")):
        rig.report(f"{kind}: {case.__name__}", case, kind)
    for case in (share_of_the_rows, faults_are_seen, mismatch_stops_the_boot):
        rig.report(case.__name__, case)


if __name__ == "__main__":
    main()
