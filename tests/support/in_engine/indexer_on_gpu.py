"""Run by SGLang's interpreter on a GPU: the hooked indexer against SGLang's own, at a model's real sizes."""

import random

import torch

from tests.support.in_engine import indexer_rig as rig

MIB = 1 << 20
K, KEPT_BLOCKS = 512, 2048


def ragged_requests(seed):
    """Make a long request among short ones, some with no rows, no keys, or fewer than k."""
    pick = random.Random(seed)
    requests = [(pick.randrange(600, 1400), pick.randrange(300_000, 500_000)), (0, 0), (0, 777), (1, 1), (300, 300)]
    requests += [(pick.randrange(1, 200), pick.randrange(200, longest)) for longest in (2_000, 40_000, 150_000)]
    pick.shuffle(requests)
    return requests


def compare(kind, requests, budget_mib, ratio=1, heads=32, seed=0, period=None):
    """With a `period` the keys repeat, as in the boot's probe, so that most scores tie."""
    data, kv = rig.check.operands(requests, heads, ratio, seed, rig.DEVICE)
    if period:
        kv = tuple(part[torch.arange(len(part), device=rig.DEVICE) % period] for part in kv)
    chosen, budget_bytes, problems = rig.selection(kind, data, kv, K, KEPT_BLOCKS), budget_mib * MIB, []

    def run(selection):
        rig.hooked(selection, budget_bytes)  # the first call of a kind has the self-check in it
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        result = rig.hooked(selection, budget_bytes)
        scratch = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - selection.result_bytes()
        if scratch > budget_bytes:
            problems.append(f"{scratch / MIB:.1f} MiB of scratch with {rig.choice(selection, budget_bytes)}")
        return result

    if max(data.lens_per_request) > 140_000 and not isinstance(rig.choice(chosen, budget_bytes), rig.tiling.Tiling):
        problems.append("it does not stream")
    return rig.differences(chosen, run) + problems


def main():
    """The cases that need one more kernel compiled come last."""
    rig.report("widening", rig.widening_problems, 100_001)
    for kind in ("full", "publish", "consume", "publish-ascending"):
        for seed, budget_mib in enumerate((256, 256, 64, 32)):
            name, ratio = f"{kind}: ragged, seed {seed}, {budget_mib} MiB", 1 + seed % 2
            rig.report(name, compare, kind, ragged_requests(seed), budget_mib, ratio, 32, seed)
        rig.report(f"{kind}: a chunk at 1M", compare, kind, [(2048, 1 << 20)], 256)
        rig.report(f"{kind}: a few rows at 1M", compare, kind, [(5, 1_000_003)], 64)
        rig.report(f"{kind}: a short prefix", compare, kind, [(2048, 30_000)], 256)
        rig.report(f"{kind}: ties", compare, kind, [(600, 300_000)], 128, 1, 32, 0, 64)
    for kind in ("full", "publish"):
        rig.report(f"{kind}: 64 heads", compare, kind, ragged_requests(9), 128, 2, 64, 9)


if __name__ == "__main__":
    main()
