"""One block of the KV cache as a file, read and written with direct I/O.

A file has the block's bytes, padding to a multiple of 4 KiB, and in its last bytes a trailer: the format's version, a
digest of the block's name, and a CRC-32 of the block.
"""

import hashlib
import os
import struct
import zlib

VERSION = 1
ALIGNMENT_BYTES = 4096  # of the address and the length in direct I/O
_TRAILER = struct.Struct("<I16sI")


class Damaged(OSError):
    """A file is not what was written under its name."""


def size_bytes(block_bytes: int) -> int:
    unaligned_bytes = block_bytes + _TRAILER.size
    return unaligned_bytes + -unaligned_bytes % ALIGNMENT_BYTES


def write(path: str, name: bytes, slot: memoryview, block_bytes: int) -> None:
    """Write a slot, which is aligned memory of the file's size that starts with the block."""
    slot[-_TRAILER.size :] = _trailer(name, slot[:block_bytes])
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_DIRECT, 0o600)
    try:
        written_bytes = os.write(descriptor, slot)
    finally:
        os.close(descriptor)
    if written_bytes != len(slot):
        raise OSError(f"only a part of {path} was written")


def read(path: str, name: bytes, slot: memoryview, block_bytes: int) -> None:
    """Fill the slot, and raise `Damaged` unless it then has the block of that name."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECT)
    try:
        read_bytes = os.readv(descriptor, [slot])
    finally:
        os.close(descriptor)
    if read_bytes != len(slot):
        raise Damaged(f"{path} is cut short")
    if slot[-_TRAILER.size :] != _trailer(name, slot[:block_bytes]):
        raise Damaged(f"{path} fails its checksum")


def _trailer(name: bytes, block: memoryview) -> bytes:
    return _TRAILER.pack(VERSION, hashlib.sha256(name).digest(), zlib.crc32(block))
