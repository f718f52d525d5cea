"""A rank's side of a resize. Every rank gets the same calls between the same two steps."""

import bisect
from collections.abc import Callable, Sequence

from tidegate.adapters.domain.cache import Addresses, CacheState
from tidegate.adapters.memory.governor import Governor
from tidegate.adapters.memory.meter import Meter
from tidegate.adapters.memory.table import CLEAR_DIFFERENCE
from tidegate.adapters.resizing.backing import Backing
from tidegate.adapters.resizing.spans import spans_of

MIB = 1 << 20
WARM_UP_BLOCKS = (1, 32)  # a GPU loads a kernel on its first use, which would double the first pause


class RankCache:
    """`check` and `take` return why the rank cannot grow, or nothing. `settle` undoes a `take` that others refused."""

    _governor: Governor
    _on_news: Callable[[], None]

    def __init__(
        self,
        rank: int,
        meter: Meter,
        backing: Backing,
        blocks: int,
        tokens_in: Callable[[int], int],
        adopts: bool = False,
    ) -> None:
        """One that `adopts` has no memory of its own until `restore` and `adopt`."""
        self._rank, self._backing, self._tokens_in = rank, backing, tokens_in
        if not adopts:
            backing.keep(spans_of(blocks))
        self.unmapped_bytes = backing.bytes_for(blocks) - backing.size_bytes if adopts else 0
        for count in WARM_UP_BLOCKS:
            backing.move([0] * count, [0] * count)
        self._blocks, self._stragglers = blocks, tuple[int, ...]()
        self._agreed_blocks = blocks
        self._full_bytes = backing.size_bytes + self.unmapped_bytes
        meter.count_mapped(backing.size_bytes)
        self._meter, self._reports, self._unreturned_bytes = meter, 0, 0

    @property
    def backing(self) -> Backing:
        return self._backing

    @property
    def addresses(self) -> Addresses:
        backing, most_tokens = self._backing, self._tokens_in(self._backing.most_blocks)
        fewest_blocks = bisect.bisect(range(backing.most_blocks), 0, key=self._tokens_in) - 1  # these hold no tokens
        bytes_per_token = (backing.most_blocks - fewest_blocks) * backing.block_bytes / most_tokens
        return Addresses(most_tokens, bytes_per_token, backing.bytes_for(1) - backing.bytes_for(0))

    @property
    def fixed_bytes(self) -> int:
        return self._backing.bytes_for(1)

    def serve(self, governor: Governor, on_news: Callable[[], None], full_tokens: int) -> None:
        self._governor, self._on_news = governor, on_news
        tokens = self._tokens_in(self._blocks)
        if full_tokens != tokens:
            self._full_bytes = self._backing.bytes_for(self._blocks_for(full_tokens))
        returned_bytes = self._full_bytes - self._backing.size_bytes - self.unmapped_bytes
        governor.cache = CacheState(tokens, tokens, returned_bytes=returned_bytes)

    def use_scratch(self, tokens: int) -> None:
        """Give a standby a small cache of its own. Its scheduler must shrink to that before the first step."""
        self._blocks, self.unmapped_bytes = self._blocks_for(tokens), 0
        self._backing.keep(spans_of(self._blocks))
        self._meter.count_mapped(self._backing.size_bytes)

    def vacate(self) -> None:
        """Give a standby's scratch back. It goes on with `expect` and `adopt`."""
        assert self._governor.cache is not None
        self._governor.before_resize()
        self._backing.vacate(self._agreed_blocks)
        self._governor.after_resize(self._governor.cache, self._backing.size_bytes)

    def expect(self, blocks: int) -> None:
        """Take note of the size that `adopt` is to bring a vacated cache to."""
        self._governor.before_resize()
        self._blocks, self._stragglers, self._unreturned_bytes = blocks, (), 0
        self.unmapped_bytes = self._backing.bytes_for(blocks)

    def restore(self) -> None:
        """Map the memory that an earlier generation has left, unless it is mapped."""
        if not self._backing.spans:
            self._governor.before_resize()
            self._backing.restore()

    def adopt(self, kept: Sequence[int], sources: Sequence[int], targets: Sequence[int]) -> None:
        """Bring the restored memory to this cache's size. All blocks but the kept ones become zeros."""
        backing = self._backing
        if sources:
            backing.keep(spans_of(self._blocks, sources))
            backing.move(sources, targets)
        backing.keep(spans_of(self._blocks))
        backing.zero_all_but(kept, self._blocks)
        self.unmapped_bytes = 0
        assert self._governor.cache is not None
        self._governor.after_resize(self._governor.cache, backing.size_bytes)

    def check(self, blocks: int, floor_bytes: int) -> str:
        more_bytes = self._more_bytes(blocks)
        if more_bytes <= (spare_bytes := self._governor.before_growth(floor_bytes)):
            return ""
        spare = f"rank {self._rank} has {max(0, spare_bytes) // MIB:,} MiB above its floor"
        return f"{spare}, and would need {-(-more_bytes // MIB):,}"

    def take(self, blocks: int) -> str:
        try:
            self._keep(spans_of(blocks, (block for block in self._stragglers if block >= blocks)))
        except (MemoryError, OSError, RuntimeError) as error:
            return f"rank {self._rank} did not get the memory: {error}"
        return ""

    def settle(self, blocks: int, stragglers: Sequence[int], sources: Sequence[int], targets: Sequence[int]) -> None:
        self._governor.before_resize()
        if sources:
            self._backing.move(sources, targets)
        self._keep(spans_of(blocks, stragglers))
        self._blocks, self._stragglers = blocks, tuple(stragglers)

    def zero(self, blocks: Sequence[int]) -> None:
        self._backing.zero([block for block in blocks if block < self._blocks])

    def report(self, wanted_blocks: int, wanted_tokens: int, busy: bool, refusal: str) -> None:
        """Only now is the memory read again, since ranks that share a host would have seen half of the change."""
        blocks, backing = self._blocks + len(self._stragglers), self._backing
        if self._stragglers:  # on a GPU each keeps far more than its own bytes, which is not another process's doing
            blocks += max(0, backing.size_bytes - backing.bytes_for(blocks)) // backing.block_bytes
        tokens = wanted_tokens if (blocks, self._blocks) == (wanted_blocks,) * 2 else self._tokens_in(blocks)
        self._reports += 1
        returned_bytes = self._full_bytes - backing.size_bytes
        state = CacheState(tokens, wanted_tokens, busy, refusal, returned_bytes, self._reports, self._unreturned_bytes)
        self._governor.after_resize(state, backing.size_bytes)
        self._on_news()

    def _keep(self, spans: Sequence[range]) -> None:
        """Back those blocks, and note whether a shrink came back to the pool: a driver may keep it for itself."""
        size_bytes, available_bytes = self._backing.size_bytes, self._meter.read().available_bytes
        self._backing.keep(spans)
        given_up_bytes = size_bytes - self._backing.size_bytes
        if given_up_bytes <= 0:  # a growth takes the driver's own memory first
            self._unreturned_bytes = max(0, self._unreturned_bytes + given_up_bytes)
        elif self._meter.read().available_bytes - available_bytes < given_up_bytes * CLEAR_DIFFERENCE:
            self._unreturned_bytes += given_up_bytes

    def _blocks_for(self, tokens: int) -> int:
        return bisect.bisect_left(range(self._backing.most_blocks), tokens, key=self._tokens_in)

    def _more_bytes(self, blocks: int) -> int:
        some_stay_beyond = any(block >= blocks for block in self._stragglers)
        backed_bytes = self._backing.bytes_for(self._blocks) if some_stay_beyond else self._backing.size_bytes
        return self._backing.bytes_for(blocks) - backed_bytes
