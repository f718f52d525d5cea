"""Run by SGLang's interpreter: its indexer with the adapter's hooks on, for the tests and the benchmark.

Import this before any of SGLang, as a rank does.
"""

import importlib
import json
import traceback

import torch

from tidegate.adapters.patching.stack import Stack
from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.sglang import targets
from tidegate.adapters.sglang.indexer import digests
from tidegate.adapters.sglang.indexer.adapter import StreamingIndexer
from tidegate.adapters.sglang.logits import LogitsBudget

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
LOGITS = LogitsBudget()
INDEXER = StreamingIndexer(LOGITS)
Stack(Settings("sglang", DEVICE.type, "", (), None, 0)).watch({}, {**LOGITS.hooks(), **INDEXER.hooks()})
assert digests.NEED in INDEXER.admit(targets.NEEDS, True)

check, selections, tiling, windows = (
    importlib.import_module(f"tidegate.adapters.sglang.indexer.{name}")
    for name in ("check", "selections", "tiling", "windows")
)
engine = importlib.import_module("sglang.srt.layers.attention.dsv4.v41_indexer")
SELECTOR = engine.TopKSelector(engine.selector.DSATopKBackend.SGL_KERNEL, DEVICE)
FUNCTIONS = {
    selections.Full: engine.full_topk.dense_prefill_topk,  # the name that its caller has bound
    selections.Publish: digests.PUBLISH.load(),
    selections.Consume: digests.CONSUME.load(),
}


def selection(kind, data, kv, k, topk_blocks, block_size=8):
    """`kind` is full, publish, publish-ascending or consume. A consumer gets the blocks that SGLang publishes."""
    if kind == "full":
        return selections.Full(data, kv, data.empty_selection(k), SELECTOR)
    source = selections.Publish(data, kv, k, topk_blocks, block_size, SELECTOR, kind == "publish-ascending")
    if kind != "consume":
        return source
    return selections.Consume(data, kv, k, stock(source)[1], block_size, SELECTOR.dense)


def hooked(chosen, budget_bytes):
    LOGITS.set(budget_bytes)
    return FUNCTIONS[type(chosen)](**vars(chosen))


def stock(chosen, budget_bytes=targets.V41_DEFAULT_BYTES):
    LOGITS.set(budget_bytes)
    return FUNCTIONS[type(chosen)].__wrapped__(**vars(chosen))


def choice(chosen, budget_bytes):
    return tiling.choose(chosen.batch, windows.local_gpu(chosen.batch.heads), *chosen.costs(), budget_bytes)


def differences(chosen, run):
    actual = check.results(chosen, run)
    return check.differences(chosen, check.results(chosen, stock), actual)


def widening_problems(count):
    """Every exponent, with groups far apart and close together, from an offset that is not aligned."""
    ours = importlib.import_module("tidegate.adapters.sglang.indexer.kernels")
    seeded = {"generator": torch.Generator().manual_seed(0)}
    payload = torch.randint(-128, 128, (count, 64), dtype=torch.int8, **seeded).to(DEVICE)
    exponents = torch.arange(count)[:, None] % 256 - torch.randint(0, 40, (count, 4), **seeded) * 3 // 4
    exponents = exponents.clamp_min(0).to(torch.uint8).view(torch.int32).flatten().to(DEVICE)
    expected, actual = (widen(payload[1:], exponents[1:]) for widen in (ours.widen_fp4_to_fp8, ours.widen))
    return [
        f"the widened {name} differ"
        for name, theirs, widened in zip(("values", "scales"), expected, actual, strict=True)
        if not torch.equal(theirs.view(torch.uint8), widened.view(torch.uint8))
    ]


def report(name, case, *args):
    """`case` returns its problems. One that raises does not stop the next."""
    try:
        problems = case(*args)
    except Exception:
        problems = [traceback.format_exc()]
    print(json.dumps({"case": name, "problems": problems}), flush=True)
