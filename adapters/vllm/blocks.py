"""Convert between tokens, blocks and bytes, with vLLM's own planner. All cache groups draw on one pool of blocks."""

import math
from fractions import Fraction
from typing import Any

from tidegate.adapters.domain.cache import FractionRule, KvCost
from tidegate.adapters.vllm import targets

_SAMPLE_BLOCKS = 1 << 16


class BlockPlan:
    """Valid from `determine_available_memory` on, when the engine has settled its block size."""

    def __init__(self, worker: Any) -> None:
        self._config = config = worker.vllm_config
        with targets.CURRENT_CONFIG.load()(config):
            self._builder = targets.BUILDER.load()(config) if targets.BUILDER.exists() else None
            if self._builder is not None:
                layers = (
                    worker.get_kv_cache_layer_configs()
                    if targets.LAYER_CONFIGS.exists()
                    else worker.get_kv_cache_spec()
                )
                self.groups = targets.BUILDER_GROUPS.load()(config, [layers])
                self.block_bytes: int = targets.BUILDER_BLOCK_BYTES.load()(self._builder, config, self.groups)
            else:
                self.groups = targets.SPEC_GROUPS.load()(config, worker.get_kv_cache_spec())
                self.block_bytes = targets.SPEC_BLOCK_BYTES.call(vllm_config=config, kv_cache_groups=self.groups)
            sample = self.cache_config(_SAMPLE_BLOCKS)
        self.page_tokens: int = targets.BLOCK_SIZES.load()(sample, config)[0]
        graphs = config.compilation_config.cudagraph_mode
        self._block_per_request = bool(sample.has_mamba_layers and graphs and graphs.has_full_cudagraphs())

        # A line through two lengths: windows and recurrent states cost the same however long a request is.
        pages = math.ceil(config.model_config.max_model_len / self.page_tokens)
        long = pages * self.page_tokens
        short = pages // 2 * self.page_tokens
        long_blocks = self._blocks_of_request(sample, long)
        growth = long_blocks - self._blocks_of_request(sample, short) if short else 0
        self._blocks_per_token: Fraction = Fraction(growth, long - short) if growth > 0 else Fraction(long_blocks, long)
        self._fixed_blocks: Fraction = 1 + long_blocks - self._blocks_per_token * long  # block 0 is never used

    def cache_config(self, blocks: int) -> Any:
        if self._builder is not None:
            return self._builder.get_kv_cache_config_from_groups(self._config, self.groups, num_blocks=blocks)
        return targets.SPEC_CONFIG.load()(self._config, self.groups, blocks * self.block_bytes)

    def cost(self, other_bytes: int) -> KvCost:
        fixed_bytes = math.ceil(self._fixed_blocks) * self.block_bytes + other_bytes
        return KvCost(
            float(self._blocks_per_token * self.block_bytes),
            fixed_bytes,
            self.page_tokens,
            splits_pages=True,
            block_bytes=self.block_bytes if self._block_per_request else 0,
            fixed_blocks=float(self._fixed_blocks),
        )

    def without_fixed_blocks(self, rule: FractionRule) -> FractionRule:
        """Charge the blocks that hold no tokens too, since a budget counts only the others as the KV cache."""
        return FractionRule(rule.whole_bytes, rule.charged_bytes + self.cost(0).fixed_bytes)

    def blocks_for(self, tokens: int) -> int:
        return math.ceil(self._fixed_blocks + tokens * self._blocks_per_token)

    def tokens_in(self, blocks: int) -> int:
        pages = (blocks - self._fixed_blocks) / (self._blocks_per_token * self.page_tokens)
        return max(0, int(pages)) * self.page_tokens

    def _blocks_of_request(self, sample: Any, tokens: int) -> int:
        model = self._config.model_config
        context_tokens = model.max_model_len
        model.max_model_len = tokens
        try:
            return round(_SAMPLE_BLOCKS / float(targets.CONCURRENCY.load()(self._config, sample)))
        finally:
            model.max_model_len = context_tokens
