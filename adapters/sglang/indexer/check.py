"""Compare a streamed selection with SGLang's own, on seeded operands."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.layers.attention.dsv4.v41_indexer import scoring

from tidegate.adapters.sglang.indexer.kernels import Vectors
from tidegate.adapters.sglang.indexer.selections import Consume, Full, Publish, Selection
from tidegate.adapters.sglang.indexer.tiling import COLUMN_STEP, Tiling, round_up

Results = tuple[torch.Tensor, ...]  # the positions, and then the blocks if it publishes any


def self_check(like: Selection, stock: Callable[..., Any]) -> list[str]:
    """Compare both paths on a ragged batch with the parameters of `like`, cut into several bands and windows."""
    k = 0
    if isinstance(like, Full):
        k = like.out.shape[1]
    elif isinstance(like, Publish | Consume):
        k = like.topk
    candidates = like.topk_blocks * like.block_size if isinstance(like, Publish) else 0
    columns = round_up(max(2 * k, candidates + 1), COLUMN_STEP)
    requests = [(3, k // 2), (2, 0), (0, 5), (11, 2 * columns + 3), (1, k + 9)]
    sample = with_operands(like, *operands(requests, like.batch.heads, 1, 0, like.kv[0].device))
    expected = results(sample, lambda selection: stock(**vars(selection)))
    return differences(sample, expected, results(sample, lambda selection: selection.stream(Tiling(8, columns, 2))))


def operands(
    requests: list[tuple[int, int]], heads: int, ratio: int, seed: int, device: torch.device
) -> tuple[Any, Vectors]:
    """Make operands for the last rows of requests, each given as rows and tokens. Torch's generator is left alone."""
    on_device = {"device": device, "generator": torch.Generator(device).manual_seed(seed)}

    def vectors(*shape: int) -> Vectors:
        exponents = torch.randint(123, 127, (*shape, 4), dtype=torch.uint8, **on_device)
        payload = torch.randint(-128, 128, (*shape, 64), dtype=torch.int8, **on_device)
        return payload, exponents.view(torch.int32).squeeze(-1)

    keys = [tokens // ratio for _, tokens in requests]
    offsets = zip(requests, itertools.accumulate(keys, initial=0), strict=False)
    starts = [start for (rows, _), start in offsets for _ in range(rows)]
    lens = [max(0, tokens - back) // ratio for rows, tokens in requests for back in reversed(range(rows))]
    q_fp4, q_sf = vectors(len(lens), heads)
    data = scoring.DeepGEMMPrefillData(
        k_slots=None,
        request_starts=torch.tensor(starts, dtype=torch.int32, device=device),
        lens_per_request=keys,
        rows_per_request=[rows for rows, _ in requests],
        compress_lens=torch.tensor(lens, dtype=torch.int32, device=device),
        q_fp4=q_fp4,
        q_sf=q_sf,
        weights=torch.randn((len(lens), heads), dtype=torch.float32, **on_device) / heads,
    )
    return data, vectors(sum(keys))


def with_operands(like: Selection, data: Any, kv: Vectors) -> Selection:
    sample = dataclasses.replace(like, data=data, kv=kv)
    if isinstance(sample, Full):
        sample.out = data.empty_selection(sample.out.shape[1])
    if isinstance(sample, Consume):  # every other block from the newest down, padded
        newest = (data.compress_lens[:, None] - 1) // sample.block_size
        steps = torch.arange(max(data.lens_per_request) // sample.block_size // 2 + 1, device=newest.device)
        sample.blocks = (newest - 2 * steps).clamp_min(-1).to(torch.int32)
    return sample


def results(selection: Selection, run: Callable[[Selection], Any]) -> Results:
    if isinstance(selection, Full):
        out = torch.full_like(selection.out, -2)  # not a valid entry, so one that stays unwritten shows
        run(dataclasses.replace(selection, out=out))
        return (out,)
    returned = run(selection)
    return returned if isinstance(returned, tuple) else (returned,)


def differences(selection: Selection, expected: Results, actual: Results) -> list[str]:
    """Say where the two differ in more than which of several equal scores they took."""
    shapes = [(result.shape, result.dtype) for result in actual]
    if shapes != [(result.shape, result.dtype) for result in expected]:
        return [f"the results have the wrong shape or type: {shapes}"]
    problems: dict[str, list[int]] = {}
    for rows, logits in scoring.score_tiles(selection.data, selection.kv):
        expected_rows = [result[rows] for result in expected]
        actual_rows = [result[rows] for result in actual]
        for problem, wrong in _compare(selection, rows, logits, expected_rows, actual_rows):
            problems.setdefault(problem, []).extend((wrong.nonzero().flatten() + rows.start).tolist())
        del logits
    return [f"{problem} in {len(rows)} rows, from row {rows[0]} on" for problem, rows in problems.items() if rows]


def _compare(
    selection: Selection, rows: slice, logits: torch.Tensor, expected: list[torch.Tensor], actual: list[torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each kind of fault, with a mask of the rows that have it."""
    lens = selection.data.compress_lens[rows, None]
    start = 0 if isinstance(selection, Full) else selection.data.request_starts[rows, None]
    theirs, ours = (torch.where(picks[0] < 0, picks[0], picks[0] - start) for picks in (expected, actual))
    yield "other positions", _other_scores(logits, lens, theirs, ours)
    yield "other padding", (expected[0].clamp_max(0) != actual[0].clamp_max(0)).any(1)
    yield "another order", ((theirs != ours) & (lens <= ours.shape[1])).any(1)
    if isinstance(selection, Publish):
        counts = -(-lens // selection.block_size)
        maxima = logits.unflatten(1, (-1, selection.block_size)).amax(2)
        maxima.scatter_(1, (counts - 1).clamp_min(0).long(), torch.inf)
        theirs = expected[1]
        ours = actual[1]
        yield "other blocks", _other_scores(maxima, counts, theirs, ours)
        if selection.blocks_ascend:
            wrong = ((theirs < 0) != (ours < 0)).any(1) | ((ours.diff() <= 0) & (ours[:, 1:] >= 0)).any(1)
        else:
            wrong = (_scores_at(maxima, counts, theirs) != _scores_at(maxima, counts, ours)).any(1)
        yield "another order of blocks", wrong


def _other_scores(scores: torch.Tensor, lens: torch.Tensor, theirs: torch.Tensor, ours: torch.Tensor) -> torch.Tensor:
    expected, actual = (_scores_at(scores, lens, picks).sort(1).values for picks in (theirs, ours))
    ordered = ours.sort(1).values
    return (expected != actual).any(1) | ((ordered.diff() == 0) & (ordered[:, 1:] >= 0)).any(1)


def _scores_at(scores: torch.Tensor, lens: torch.Tensor, picks: torch.Tensor) -> torch.Tensor:
    """NaN, which equals nothing, for a pick that the row cannot see."""
    values = scores.gather(1, picks.clamp(0, scores.shape[1] - 1).long())
    return values.masked_fill(picks == -1, -torch.inf).masked_fill((picks < -1) | (picks >= lens), torch.nan)
