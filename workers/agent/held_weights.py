"""Whether the weights that a node's agent holds are those that a launch would load."""

from tidegate.adapters.protocol.weights import WeightsLabel, weights_shelf
from tidegate.adapters.protocol.wire import restore
from tidegate.workers.agent.holder import Holder
from tidegate.workers.engines import ENGINES
from tidegate.workers.spec import LaunchSpec


class HeldWeights:
    def __init__(self, holder: Holder) -> None:
        self._holder = holder
        self._loaded_by: LaunchSpec | None = None

    @property
    def takes_memory(self) -> bool:
        return any(map(self._holder.size_bytes, self._shelves))

    @property
    def is_complete(self) -> bool:
        return bool(self._shelves) and all(map(self._holder.label, self._shelves))

    def reason_to_reload(self, spec: LaunchSpec) -> str:
        """Say why they are not known to be the same. Return nothing if they are, or if some rank has none."""
        labels = [restore(WeightsLabel, self._holder.label(shelf)) for shelf in self._shelves]
        if self._loaded_by is None or not all(labels):
            return ""
        if self._loaded_by.origin is None or spec.origin is None:
            return "the preflight has not found where they come from"
        before = _settings(self._loaded_by)
        if changed := [name for name, value in _settings(spec).items() if value != before[name]]:
            return f"{changed[0]} has changed"
        return spec.origin.change_since(self._loaded_by.origin, min(label.loaded_ns for label in labels))

    def before_launch(self, spec: LaunchSpec) -> bool:
        """Let go, unless that launch adopts them. Return whether any memory goes back."""
        if spec.weights.adopts:
            return False
        shelves, self._loaded_by = self._shelves, spec
        return bool(shelves) and self._holder.clear(*shelves)

    @property
    def _shelves(self) -> list[str]:
        return list(map(weights_shelf, self._loaded_by.ranks)) if self._loaded_by else []


def _settings(spec: LaunchSpec) -> dict[str, object]:
    """Return those that the loaded tensors may depend on. Some of a model's buffers go by the sizes of a launch."""
    return {
        "the model": spec.model,
        "the engine": (spec.engine, spec.engine_version, spec.python, spec.device),
        "the container or its setup": spec.container,
        "the GPUs": spec.visible_devices,
        "the layout": spec.layout,
        "engine_args": ENGINES[spec.engine].rank_args(spec.engine_args),
        "env": spec.env,
        "an adapter": spec.adapters,
        "the context, the chunk or the most requests": (spec.context_tokens, spec.max_chunk_tokens, spec.max_requests),
    }
