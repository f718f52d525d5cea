"""Give a chunk of a prompt NaN logits if any of its tokens has NaN. Every rank then learns of it from the logits."""

import math
from collections.abc import Callable
from typing import Any

from tidegate.adapters.nans import rows
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.sglang import targets

PREFILL_MODES = ("EXTEND", "MIXED")
MOST_STEP_TOKENS = 1 << 20


def finishes_every_row(runner: Any) -> bool:
    """Where a model finishes only a chunk's last rows, the others may have any content at its end."""
    return not (_replays_tail(runner) or any(hasattr(module, "rows_out") for module in runner.model.modules()))


def pass_nan_to_last_rows(
    original: Callable[..., Any], processor: Any, hidden_states: Any, before_norm: Any, captured: Any, step: Any
) -> Any:
    """ERNIE 5.5 gives the other rows its last norm's output as zeros, so the states for a draft are read too."""
    if step.forward_mode.name in PREFILL_MODES and len(hidden_states):
        has_nan = rows.all_nan(hidden_states)
        for_draft = _last_layer(captured) if before_norm is None else before_norm
        if for_draft is not None and for_draft.ndim == 2 and len(for_draft) == len(hidden_states):
            has_nan |= rows.all_nan(for_draft[:, -hidden_states.shape[1] :])
        ends = step.extend_seq_lens.cumsum(0)
        by_request = rows.by_request(has_nan, ends - step.extend_seq_lens, step.extend_seq_lens)
        first_column = hidden_states[:, 0]
        first_column[ends - 1] = first_column[ends - 1].masked_fill(by_request, math.nan)
    return original(processor, hidden_states, before_norm, captured, step)


class TailCheck:
    """DeepSeek-V4.1 runs its late layers on a chunk's tail alone. So its tokens are read at the last layer that
    writes all of them to the cache."""

    def __init__(self) -> None:
        self._has_nan: Any = None  # by token, at one address for good, since a CUDA graph may write to it

    def hooks(self) -> Hooks:
        """Install them before the engine captures its graphs."""
        return {targets.V41_LAST_WRITE: self._write}

    def applies_to(self, runner: Any) -> bool:
        """Under context parallelism, a rank has only some of the tokens at that layer."""
        flags = runner.server_args
        return _replays_tail(runner) and flags.attn_cp_size == 1 and not flags.enable_prefill_cp

    def mark(self, logits: Any, step: Any, group: Any) -> None:
        """Put NaN into the logits of each request that has had it in a token, on all ranks of the group."""
        if step.forward_mode.name not in PREFILL_MODES or self._has_nan is None:
            return
        lengths = step.extend_seq_lens[: len(logits)]
        has_nan = self._has_nan[: sum(step.extend_seq_lens_cpu)]
        finds = rows.by_request(has_nan, lengths.cumsum(0) - lengths, lengths).float()
        if group.world_size > 1:
            finds = group.all_reduce(finds)
        logits[: len(lengths), 0].masked_fill_(finds > 0, math.nan)

    def _write(self, write: Callable[..., None], backend: Any, **arguments: Any) -> None:
        import torch

        inputs = arguments["x"][:MOST_STEP_TOKENS]
        if self._has_nan is None:  # in a warm-up, which precedes every capture
            with torch.inference_mode(False):
                self._has_nan = torch.zeros(MOST_STEP_TOKENS, dtype=torch.bool, device=inputs.device)
        self._has_nan[: len(inputs)] = rows.with_nan(inputs)
        write(backend, **arguments)


def _replays_tail(runner: Any) -> bool:
    return bool(getattr(runner.attn_backend, "enable_decoder_swa_bounded_replay", False))


def _last_layer(captured: Any) -> Any:
    """A draft gets some layers' states, in a list or side by side in one tensor."""
    if isinstance(captured, list):
        return captured[-1] if captured else None
    return captured
