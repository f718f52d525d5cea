"""Follow the gateway's file of keys and its certificate while they change. The gateway's node may not have them."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from tidegate.controller.config import gateway_access
from tidegate.controller.config.documents import read_file
from tidegate.controller.config.schema import Gateway, locate
from tidegate.controller.errors import Refusal
from tidegate.controller.state.events import EventLog
from tidegate.workers.gateway.directions import digest_of

Value = TypeVar("Value")


class _Followed(Generic[Value]):
    """The last good value of some files."""

    def __init__(self, setting: str, paths: Sequence[Path], load: Callable[[], Value]) -> None:
        self.value: Value | None = None
        self._setting = setting
        self._paths = paths
        self._load = load
        self._seen: list[bytes | None] | None = None
        self._loaded: list[bytes | None] | None = None

    def refresh(self, events: EventLog) -> None:
        """Load the files again if they have changed. Two looks must agree, since a file may be half written."""
        contents = list(map(_content_of, self._paths))
        is_first = self._seen is None
        is_settled = contents == self._seen
        self._seen = contents
        if contents == self._loaded or not (is_first or is_settled):
            return
        self._loaded = contents
        try:
            self.value = self._load()
        except Refusal as refusal:
            events.add("warning", f"{refusal}; the gateway keeps what it last had")
            return
        if not is_first:
            events.add("gateway", f"{self._setting} has been read again")


class GatewayFiles:
    def __init__(self, gateway: Gateway, folder: Path) -> None:
        self._keys: _Followed[dict[str, str]] | None = None
        self._certificate: _Followed[str] | None = None
        self.request_log = str(locate(gateway.request_log, folder)) if gateway.request_log else None
        if gateway.api_keys_file is not None:
            path = locate(gateway.api_keys_file, folder)
            self._keys = _Followed(gateway_access.KEYS_SETTING, [path], functools.partial(_read_names, path))
        if (tls := gateway.tls) is not None:
            paths = [locate(tls.cert_file, folder), locate(tls.key_file, folder)]
            read = functools.partial(gateway_access.read_certificate, tls, folder)
            self._certificate = _Followed(gateway_access.TLS_SETTING, paths, read)

    def refresh(self, events: EventLog) -> None:
        for followed in (self._keys, self._certificate):
            if followed is not None:
                followed.refresh(events)

    @property
    def has_tls(self) -> bool:
        return self._certificate is not None

    @property
    def key_digests(self) -> tuple[str, ...] | None:
        return None if self._keys is None else tuple(self.key_names)

    @property
    def key_names(self) -> dict[str, str]:
        return (self._keys.value if self._keys else None) or {}

    @property
    def certificate(self) -> str | None:
        return None if self._certificate is None else self._certificate.value or ""

    @property
    def unread(self) -> tuple[str, ...]:
        """Name the fields of the gateway's directions for which this controller has never read a good file."""
        fields = {"key_digests": self._keys, "certificate": self._certificate}
        return tuple(name for name, followed in fields.items() if followed and followed.value is None)


def _read_names(path: Path) -> dict[str, str]:
    """Return the keys' names by their digests."""
    entries = enumerate((gateway_access.read_keys(path) or {}).items(), 1)
    return {digest_of(key): gateway_access.shown_name(name, number) for number, (name, key) in entries}


def _content_of(path: Path) -> bytes | None:
    try:
        return read_file(path, "")
    except Refusal:
        return None
