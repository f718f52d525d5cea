"""What the disk adds to a rank's budget."""

from tidegate.adapters.disk.copier import buffer_bytes
from tidegate.adapters.disk.transfers import HOST_BUFFERS
from tidegate.adapters.memory.meter import Meter
from tidegate.adapters.protocol.settings import Settings


def buffers_bytes(settings: Settings, meter: Meter, block_bytes: int) -> int:
    """Return what the transfers take of the memory that the KV cache comes from."""
    if settings.disk is None:
        return 0
    on_device = 1 if settings.device == "cuda" else 0
    on_host = 0 if meter.host_memory() is None else HOST_BUFFERS
    return (on_device + on_host) * buffer_bytes(block_bytes)
