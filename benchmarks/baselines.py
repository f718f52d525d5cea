"""What operators do today. This runs in an engine's interpreter too."""

from dataclasses import dataclass

CHUNK_TOKENS = 2048


@dataclass(frozen=True)
class Baseline:
    name: str
    release_from_tokens: int = 0
    chunk_tokens: int = CHUNK_TOKENS
    sizer: bool = False
    expandable: bool = False
    cap_bytes: int = 0  # above what is reserved at rest

    def chunk_at(self, prefix_tokens: int) -> int:
        if self.sizer:
            return min(CHUNK_TOKENS, max(256, int(2e8 / max(1, prefix_tokens)) // 256 * 256))
        return self.chunk_tokens

    def start(self) -> int:
        """Empties the cache and sets the allocator up. Returns the bytes at rest."""
        import torch

        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{self.expandable}")
        resting, total = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((resting + self.cap_bytes) / total if self.cap_bytes else 1.0)
        return int(resting)

    def after_chunk(self, end_tokens: int) -> None:
        import torch

        if 0 < self.release_from_tokens <= end_tokens:
            torch.cuda.empty_cache()


STOCK = Baseline("stock")
UNCAPPED = (
    STOCK,
    Baseline("release every chunk", release_from_tokens=8192),
    Baseline("chunk of 512", chunk_tokens=512),
    Baseline("hand-made sizer", sizer=True),
    Baseline("expandable_segments", expandable=True),
)
