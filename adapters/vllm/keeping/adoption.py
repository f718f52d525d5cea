"""In the scheduler's process: find the last generation's blocks on all ranks, and put them into the prefix cache."""

from typing import Any

from tidegate.adapters.protocol.keeping import Adoption
from tidegate.adapters.vllm import reuse
from tidegate.adapters.vllm.block_pool import Blocks
from tidegate.adapters.vllm.keeping import entries
from tidegate.adapters.vllm.keeping.publisher import Publisher, Tally, on_ranks


def adopt(core: Any, publisher: Publisher | None = None) -> Publisher | None:
    """Call this before the first step, and before any other hook of the scheduler is set.

    A standby calls it again when it takes over, with the publisher that the first call has returned.
    """
    listings, changed, problems = zip(*on_ranks(core, "find"), strict=True)
    unproven = reuse.cache_problem(core.scheduler)
    problem = next(filter(None, problems), unproven and f"it {unproven}")
    found = {} if problem else entries.on_all_ranks(listings)
    pool = Blocks(core.scheduler)
    placement = entries.place(found, pool.blocks)
    changed_blocks = len(set().union(*changed))
    outcome = Adoption(sum(map(Tally(core.scheduler).tokens_of, placement.entries.values())), changed_blocks)
    on_ranks(core, "adopt", list(placement.entries), placement.sources, placement.targets, outcome)
    if problem:
        on_ranks(core, "give_up", problem)
        return None
    pool.cache(placement.entries)
    if publisher is None:
        publisher = Publisher(core)
        publisher.install()
    publisher.start_from(placement.entries)
    return publisher
