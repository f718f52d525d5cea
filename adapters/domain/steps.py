"""The shapes of steps, and what was measured of them."""

from dataclasses import dataclass

LEAST_PREFILL_TOKENS = 32  # no step's prompts are cut to fewer, even for logprobs or if its decoding reaches a gap


@dataclass(frozen=True)
class ProbeShape:
    """The shape of one step. With no chunk it only decodes, and one of its requests has the prefix."""

    chunk_tokens: int
    prefix_tokens: int  # summed over its requests
    requests: int = 1  # that share the chunk
    workspace_percent: int = 0  # run it in a workspace of so much of its plain peak
    decodes: int = 0  # the requests that decode in it, with their drafts
    logprobs: bool = False  # of the prompt
    images: bool = False  # or any other input for an encoder

    @property
    def plain(self) -> "ProbeShape":
        return ProbeShape(self.chunk_tokens, self.prefix_tokens)

    @property
    def is_plain(self) -> bool:
        return self.is_alone and not self.workspace_percent

    @property
    def width(self) -> int:
        """All requests in the step."""
        return self.requests + self.decodes if self.chunk_tokens else self.decodes

    @property
    def is_batch(self) -> bool:
        """Requests that only decode or sample."""
        return not self.chunk_tokens or (self.requests == self.chunk_tokens > 1 and not self.decodes)

    def includes(self, other: "ProbeShape") -> bool:
        """Tell whether it is at least as large in every way, and of every kind that the other is."""
        sizes = (self.chunk_tokens, self.prefix_tokens, self.width, self.logprobs, self.images)
        other_sizes = (other.chunk_tokens, other.prefix_tokens, other.width, other.logprobs, other.images)
        is_same_kind = bool(self.workspace_percent) == bool(other.workspace_percent)
        return is_same_kind and all(size >= other_size for size, other_size in zip(sizes, other_sizes, strict=True))

    @property
    def is_alone(self) -> bool:
        """One prompt's chunk, and nothing else."""
        return self.requests == 1 and not (self.decodes or self.logprobs or self.images)

    def __str__(self) -> str:
        if not self.chunk_tokens:
            return f"{self.decodes} decoding requests"
        if self.requests == self.chunk_tokens > 1:
            return f"{self.requests} requests"
        parts = [
            f"a chunk of {self.chunk_tokens:,} tokens on a prefix of {self.prefix_tokens:,}",
            f"for {self.requests} requests" if self.requests > 1 else "",
            f"beside {self.decodes} decoding requests" if self.decodes else "",
            "with prompt logprobs" if self.logprobs else "",
        ]
        return " ".join(filter(None, parts))


@dataclass(frozen=True)
class Measurement:
    shape: ProbeShape
    live_bytes: int  # the step's peak, above what stays
    reserved_bytes: int  # the same with the allocator's rounding, from an empty cache
    seconds: float
    error: str = ""  # why the engine could not run it; its sizes then mean nothing


@dataclass(frozen=True)
class Reach:
    """The shapes that the probe can run."""

    context_tokens: int
    page_tokens: int  # a prefix is a multiple of this
    requests: int  # in one batch
    decode_tokens: int = 0  # what a decoding request takes of a step; 0 if this probe cannot decode
    mixes: bool = False  # whether requests decode in the same step as a chunk
    logprobs: bool = False
    chunk_page_tokens: int = 1  # a chunk is a multiple of this
    can_carve: bool = False  # whether a workspace works with this allocator


@dataclass(frozen=True)
class Probed:
    measured: tuple[Measurement, ...]
    max_requests: int
    seconds: float
    first_step_seconds: float = 0  # the part of that which the engine's first step would have taken anyway
    served: tuple[Measurement, ...] = ()  # steps that took more than those say, on the engine as it serves
    too_large: tuple[Measurement, ...] = ()  # an earlier boot ran out of memory on each, so it takes at least that
    decode_tokens: int = 0  # what each request that decodes beside a chunk adds to its step
    step_tokens: int = 0  # the most that the engine runs in a step, those included
    expandable: bool = False  # whether the allocator has expandable segments
    backend_bytes: int = 0  # what the attention backends hold beside the cache


@dataclass(frozen=True)
class Gap:
    """No step may have a size between these two. Attention splits such a step over the GPU, and that takes more memory
    than a larger one does."""

    low_tokens: int
    high_tokens: int

    def forbids(self, tokens: int) -> bool:
        return self.low_tokens < tokens < self.high_tokens

    def cut(self, tokens: int) -> int:
        return self.low_tokens if self.forbids(tokens) else tokens


@dataclass(frozen=True)
class Split:
    """Attention splits the short prompts and the decoding of a step over the GPU as one, even beside longer prompts."""

    prompt_tokens: int  # the longest that counts as short
    step_tokens: int  # the most that are split
    weight: int  # how many other tokens take the memory of one of them
