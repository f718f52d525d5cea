"""How much memory a model's weights take."""

import itertools
from typing import Any


def weights_bytes(*models: Any) -> int:
    """Add up the parameters and buffers. Tied and sliced ones count once."""
    tensors = (tensor for model in models for tensor in itertools.chain(model.parameters(), model.buffers()))
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
