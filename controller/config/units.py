"""Sizes, token counts and addresses as people type them. Parsed once, at the edge."""

import ipaddress
import re
from decimal import Decimal

from tidegate.workers.spec import Address

MIB = 1 << 20
GIB = 1 << 30
_LARGEST = (1 << 63) - 1  # what the admin API can carry

_QUANTITY = re.compile(r"(\d[\d_]*(?:\.\d*)?|\.\d+)(e\+?\d{1,2})?\s*([a-z]*)", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([, ]\d{3})+\s*(b|bytes?)?", re.ASCII)
_TOKENS_WORD = re.compile(r"\s*tokens?\s*$", re.IGNORECASE)
_HOST_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?")

_BYTE_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_TOKEN_UNITS = {"": 1, "k": 1024, "ki": 1024, "m": 1024**2, "mi": 1024**2}


def parse_bytes(text: object) -> int:
    size = int(_quantity(str(text), _BYTE_UNITS, "a size, such as 2GiB, 512 MB, 2g or a number of bytes"))
    if size < MIB and re.search("[1-9]", str(text)):
        raise ValueError(f"{str(text)!r} is only {size} bytes; if you meant more, give a unit, such as GiB")
    return size


def parse_tokens(text: object) -> int:
    count = _quantity(_TOKENS_WORD.sub("", str(text)), _TOKEN_UNITS, "a number of tokens, such as 2048 or 128k")
    if count % 1 or re.fullmatch(r"\d+\.\d{3}", str(text)):  # 32.000 is thirty-two thousand in much of the world
        raise ValueError(f"{str(text)!r} is not a whole number of tokens")
    return int(count)


def parse_number(text: object) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", str(text).strip()):
        raise ValueError(f"{text!r} is not a number such as 0.5")
    return float(str(text))


def says_tokens(text: object) -> bool:
    return _TOKENS_WORD.search(str(text)) is not None


def parse_address(text: object) -> Address:
    """Parse `HOST:PORT`. A bare port is on loopback."""
    host, _, port = str(text).strip().removeprefix("http://").removesuffix("/").rpartition(":")
    if not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError(f"{str(text)!r} is not HOST:PORT with a port from 1 to 65535")
    if ":" in host and not host.startswith("["):
        raise ValueError(f"{str(text)!r} is ambiguous; write an IPv6 address in brackets, as in [::1]:8000")
    return Address(parse_host(host.strip("[]")) if host else "127.0.0.1", int(port))


def parse_host(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        if not _HOST_NAME.fullmatch(text) or text.replace(".", "").isdigit():
            raise ValueError(f"{text!r} is not an IP address or a host name") from None
        return text


def show_bytes(size: float) -> str:
    if abs(size) >= GIB:
        return f"{size / GIB:.2f} GiB"
    return f"{size / MIB:.0f} MiB" if abs(size) >= 10 * MIB or not size else f"{size / MIB:.2f} MiB"


def spell_bytes(size: int) -> str:
    """Write the size exactly, as short as a config can have it."""
    spellings = []
    for unit in ("TiB", "GiB", "MiB", "TB", "GB", "MB"):
        unit_bytes = _BYTE_UNITS[unit.lower()]
        if size >= unit_bytes and size * 100 % unit_bytes == 0:
            spellings.append(f"{Decimal(size) / unit_bytes:f}{unit}")
    return min([*spellings, str(size)], key=len)


def _quantity(typed: str, units: dict[str, int], expected: str) -> Decimal:
    text = " ".join(typed.lower().split())
    if _GROUPED.fullmatch(text):
        text = re.sub("[, ]", "", text)
    elif "," in text:
        raise ValueError(f"{typed!r} is ambiguous; write it without the comma, with a point for a fraction")
    match = _QUANTITY.fullmatch(text)
    if match is None or match[3] not in units:
        raise ValueError(f"{typed!r} is not {expected}")
    amount = Decimal(match[1].replace("_", "") + (match[2] or "")) * units[match[3]]
    if amount > _LARGEST:
        raise ValueError(f"{typed!r} is too large")
    return amount


def show_chunks(largest_tokens: int, smallest_tokens: int) -> str:
    return " down to ".join(f"{size:,}" for size in dict.fromkeys((largest_tokens, smallest_tokens)))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
