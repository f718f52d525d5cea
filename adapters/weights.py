"""How much memory a model's weights take."""

import itertools
from typing import Any


def weights_bytes(model: Any) -> int:
    """Parameters and buffers, with tied and sliced ones counted once."""
    storages = (tensor.untyped_storage() for tensor in itertools.chain(model.parameters(), model.buffers()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
