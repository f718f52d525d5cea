"""The hooks that send each of SGLang's selections down the streamed path or its own."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tidegate.adapters.patching.hooks import AdapterError, Hooks, Need
from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.sglang.indexer import digests, tiling
from tidegate.adapters.sglang.logits import LogitsBudget

if TYPE_CHECKING:
    from tidegate.adapters.sglang.indexer.selections import Selection

SWITCH_VARIABLE = "TIDEGATE_STREAMING_INDEXER"
LEAST_RETRIED_BYTES = 64 << 20  # a step's other tensors are larger, and would find no room either


class StreamingIndexer:
    """Its hooks only pass calls on, until `admit` has found the engine to be the one that it was written for."""

    def __init__(self, logits: LogitsBudget) -> None:
        self._logits = logits
        self._admitted = False
        self._checked: set[str] = set()

    def hooks(self) -> Hooks:
        return {
            digests.FULL: functools.partial(self._select, "Full"),
            digests.PUBLISH: functools.partial(self._select, "Publish"),
            digests.CONSUME: functools.partial(self._select, "Consume"),
        }

    def admit(self, needs: tuple[Need, ...], wanted: bool) -> tuple[Need, ...]:
        """Returns the needs for the rank to report: without this adapter's, unless it applies.

        The controller compares the reports, so a boot in which only some ranks would stream does not go on.
        """
        if wanted and os.environ.get(SWITCH_VARIABLE) != "0":
            sources = Sources.of("sglang")
            try:
                for target in digests.NEED.targets:
                    sources.check(target)
                self._admitted = True
            except AdapterError as error:
                print(f"tidegate: the streaming indexer is not applied: {error}", file=sys.stderr, flush=True)
        return tuple(need for need in needs if self._admitted or need != digests.NEED)

    def _select(self, kind: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._admitted or (budget_bytes := self._logits.size_bytes) is None:
            return original(*args, **kwargs)
        import torch

        from tidegate.adapters.sglang.indexer import selections, windows

        selection: Selection = getattr(selections, kind)(*args, **kwargs)
        batch = selection.batch
        keys = selection.kv[0]
        capturing = keys.is_cuda and torch.cuda.is_current_stream_capturing()
        if capturing or not (batch.rows and batch.keys and windows.scores_in_fp32() and selection.can_stream()):
            return original(*args, **kwargs)
        if kind not in self._checked:  # whatever this call's shape, so that it happens in the boot's first step
            _require_same(selection, original)
            self._checked.add(kind)

        gpu = windows.local_gpu(batch.heads)
        (stock, stream) = selection.costs()
        if self._logits.filling and tiling.stock_rows(batch, gpu, stock, budget_bytes) < batch.rows:
            # From the size at which a batch is cut up, one shape may take the whole budget and its neighbour half.
            torch.empty(budget_bytes + selection.result_bytes(), dtype=torch.uint8, device=keys.device)

        def select_within(budget_bytes: int) -> Any:
            choice = tiling.choose(batch, gpu, stock, stream, budget_bytes)
            if isinstance(choice, tiling.Tiling):
                return selection.stream(choice)
            with self._logits.lowered(choice.logits_bytes):
                return original(*args, **kwargs)

        if self._logits.filling:  # the probe must see the whole cost
            return select_within(budget_bytes)
        return _in_smaller_tiles_if_need_be(select_within, budget_bytes)


def _in_smaller_tiles_if_need_be(select_within: Callable[[int], Any], budget_bytes: int) -> Any:
    """Tensors that outlive their step can leave the workspace no gap for a whole tile, which may be larger than the
    floor too. A selection changes no state and has no collective, so one rank can do it again in smaller tiles."""
    import torch

    while budget_bytes > LEAST_RETRIED_BYTES:
        with contextlib.suppress(torch.OutOfMemoryError):
            return select_within(budget_bytes)
        budget_bytes //= 2
    return select_within(budget_bytes)


def _require_same(selection: "Selection", original: Callable[..., Any]) -> None:
    from tidegate.adapters.sglang.indexer.check import self_check

    way_out = f"To serve without it, set {SWITCH_VARIABLE}=0 in `env`"
    try:
        problems = self_check(selection, original)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise AdapterError(
            f"the streaming indexer cannot stand in for {original.__name__}: {cause}. {way_out}"
        ) from error
    if problems:
        raise AdapterError(f"the streaming indexer differs from {original.__name__}: {'; '.join(problems)}. {way_out}")
