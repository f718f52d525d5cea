"""Whether batches of short and long prompts keep to their predicted memory, and leave the chunk as it was."""

import random
from concurrent.futures import ThreadPoolExecutor

from benchmarks.resize_gpu.pair import Pair, Result
from tests.support.serve import prompt_of

KNOWN = (
    [16] * 32,
    [100] * 8,
    [250] * 32,
    [250] * 3 + [1900] * 3,
    [1900] * 3 + [250] * 3,
    [250] * 4 + [7000],
    [250] * 4 + [300] * 20,
    [60] * 16 + [3000] * 2,
)
SIZES, DRAWN = (8, 60, 130, 250, 256, 300, 600, 1000, 1900, 5000), 12


def mixed_prompts(pair: Pair) -> Result:
    """One batch at a time, and then four."""

    def overruns() -> int:
        return int(sum(pair.served.metric("tidegate_transient_overruns_total").values()))

    def send(sizes: list[int]) -> None:
        pair.served.complete([prompt_of(size, random.random()) for size in sizes], 24)

    rng, before = random.Random(0), overruns()
    drawn = [rng.choices(SIZES, k=rng.randint(2, 14)) for _ in range(2 * DRAWN)]
    for clients, batches in ((1, [*KNOWN, *drawn[:DRAWN]]), (4, drawn[DRAWN:])):
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(send, batches))
    status = pair.status()
    return {"overruns": overruns() - before, "chunk_tokens": status.knobs.chunk_tokens, "restarts": status.restarts}
