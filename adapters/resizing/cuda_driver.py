"""The CUDA driver's calls for virtual memory, on the rank's device. PyTorch offers none of them."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64

_DEVICE = _NON_MIGRATABLE = _FILE_DESCRIPTOR = 1
_READ_WRITE, _OUT_OF_MEMORY, _HAS_VIRTUAL_MEMORY = 3, 2, 102


class _Allocation(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("kind", "handle_kinds", "location_kind", "device")),
        ("unused", c_uint64 * 2),
    )


class Driver:
    """The calling thread must have used the device. A block of memory lives while it has a handle, a mapping or an
    exported descriptor."""

    def __init__(self, device: int, exports: bool = False) -> None:
        self._library, self.device = ctypes.CDLL("libcuda.so.1"), device
        self._allocation = _Allocation(_NON_MIGRATABLE, _FILE_DESCRIPTOR if exports else 0, _DEVICE, device)
        self._access = (c_int * 3)(_DEVICE, device, _READ_WRITE)
        supported, granule = c_int(), c_size_t()
        self._call("cuDeviceGetAttribute", byref(supported), _HAS_VIRTUAL_MEMORY, device)
        if not supported.value:
            raise OSError("the device has no virtual memory management")
        self._call("cuMemGetAllocationGranularity", byref(granule), byref(self._allocation), 0)
        self.granule_bytes = granule.value

    def reserve(self, size_bytes: int) -> int:
        self._call("cuMemAddressReserve", byref(address := c_uint64()), size_bytes, 0, 0, 0)
        return address.value

    def create(self, size_bytes: int) -> int:
        self._call("cuMemCreate", byref(handle := c_uint64()), size_bytes, byref(self._allocation), 0)
        return handle.value

    def export(self, handle: int) -> int:
        """Return a file descriptor for the memory, which the caller must close."""
        self._call("cuMemExportToShareableHandle", byref(descriptor := c_int(-1)), handle, _FILE_DESCRIPTOR, 0)
        return descriptor.value

    def take(self, descriptor: int) -> int:
        """Return a handle for exported memory. The descriptor stays open."""
        self._call("cuMemImportFromShareableHandle", byref(handle := c_uint64()), descriptor, _FILE_DESCRIPTOR)
        return handle.value

    def release(self, handle: int) -> None:
        self._call("cuMemRelease", handle)

    def map(self, address: int, size_bytes: int, handle: int) -> None:
        self._call("cuMemMap", address, size_bytes, 0, handle, 0)

    def allow(self, address: int, size_bytes: int) -> None:
        """Like `unmap`, it takes any run of whole mappings."""
        self._call("cuMemSetAccess", address, size_bytes, self._access, 1)

    def unmap(self, address: int, size_bytes: int) -> None:
        self._call("cuMemUnmap", address, size_bytes)

    def zero(self, address: int, size_bytes: int) -> None:
        self._call("cuMemsetD8_v2", address, 0, size_bytes)

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        self._call("cuMemcpyDtoD_v2", target, source, size_bytes)

    def upload(self, address: int, content: bytes) -> None:
        self._call("cuMemcpyHtoD_v2", address, content, len(content))

    def download(self, address: int, into: ctypes.Array[ctypes.c_char]) -> None:
        self._call("cuMemcpyDtoH_v2", into, address, len(into))

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")

    def _call(self, name: str, *arguments: object) -> None:
        wide = (c_uint64(argument) if isinstance(argument, int) else argument for argument in arguments)
        if (status := getattr(self._library, name)(*wide)) == _OUT_OF_MEMORY:
            raise MemoryError(f"CUDA out of memory in {name}")
        if status:
            raise OSError(f"{name} failed with CUDA error {status}")
