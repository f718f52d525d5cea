"""An adapter for SGLang's prefix cache. Every hit computes its last window again, as DeepSeek-V4.1's does."""


def install(module):
    module.UnifiedRadixCache.window_reprefill_tail_tokens = lambda self, req=None: self.sliding_window_size
