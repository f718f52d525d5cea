"""Where vLLM takes the chunk that it was launched with for the one that it will run."""

from collections.abc import Callable
from typing import Any

from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.vllm import targets


def hooks() -> Hooks:
    return {targets.SKIPPED_ROWS: _skip_no_rows, targets.BATCH_DEFAULTS: _make_room_for_an_image}


def whole_tokens(config: Any) -> int:
    """The largest image, or other encoder input, that must go into one step. 0 if all can be split."""
    if not (config.scheduler_config.disable_chunked_mm_input and config.model_config.is_multimodal_model):
        return 0
    launched_tokens: int = config.scheduler_config.max_num_batched_tokens
    return min(launched_tokens, _largest_image_tokens(config.model_config) or launched_tokens)


def skips_sizes(config: Any) -> bool:
    """Whether only the token budget and the ends of prompts decide how large a step is."""
    model, slots = config.model_config, getattr(config.speculative_config, "max_num_new_slots_for_drafting", 0)
    return not (
        model.is_hybrid or model.is_multimodal_model or config.scheduler_config.long_prefill_token_threshold or slots
    )


def _skip_no_rows(min_remaining: Callable[..., int | None], *args: Any, **kwargs: Any) -> None:
    """DeepSeek-V4.1 leaves rows of a prompt's early chunks out, which is right only for a chunk too large for a CUDA
    graph. It decides by the launch value, so a chunk that shrank later would attend to rows that were never written."""


def _make_room_for_an_image(
    set_defaults: Callable[..., None], arguments: Any, usage: Any, model: Any, *args: Any, **kwargs: Any
) -> None:
    """vLLM does this only for a chunk that nobody has stated. Steps without an image still keep to the stated one."""
    set_defaults(arguments, usage, model, *args, **kwargs)
    if model.is_multimodal_model and (getattr(model, "is_mm_prefix_lm", False) or arguments.disable_chunked_mm_input):
        arguments.max_num_batched_tokens = max(arguments.max_num_batched_tokens, _largest_image_tokens(model))


def _largest_image_tokens(model: Any) -> int:
    found = targets.LARGEST_IMAGE.load()(model) if targets.LARGEST_IMAGE.exists() else None
    return int(found[0]) if found else 0
