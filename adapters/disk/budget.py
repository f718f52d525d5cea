"""What the disk adds to a rank's budget."""

from tidegate.adapters.disk.copier import buffer_bytes
from tidegate.adapters.disk.transfers import HOST_BUFFERS
from tidegate.adapters.rank import Rank


def buffers_bytes(rank: Rank, block_bytes: int) -> int:
    """Return what the transfers take of the memory that the KV cache comes from."""
    if rank.settings.disk is None:
        return 0
    on_device = 1 if rank.settings.device == "cuda" else 0
    on_host = 0 if rank.meter.host_memory() is None else HOST_BUFFERS
    return (on_device + on_host) * buffer_bytes(block_bytes)
