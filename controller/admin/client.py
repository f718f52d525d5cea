"""The command line's end of the admin API."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from tidegate.controller.admin import admin_pb2_grpc
from tidegate.controller.config.credentials import read_token
from tidegate.controller.config.documents import read_file
from tidegate.controller.config.units import parse_address
from tidegate.controller.errors import NotReady, Refusal, TidegateError
from tidegate.workers.spec import ADMIN_TOKEN_VARIABLE

_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]


class Unreachable(TidegateError):
    pass


class NobodyListens(Unreachable):
    """The connection was refused, so it is no matter of TLS or of a link."""


@dataclass(frozen=True)
class Target:
    address: str
    token_file: Path | None = None
    ca_file: Path | None = None  # with this, the connection uses TLS


@contextlib.contextmanager
def admin_client(target: Target) -> Iterator[admin_pb2_grpc.AdminStub]:
    try:
        address = str(parse_address(target.address))
    except ValueError as error:
        raise Refusal(f"--admin: {error}") from None
    token = read_token(target.token_file, "--token-file")
    if target.ca_file:
        trusted = grpc.ssl_channel_credentials(read_file(target.ca_file, "--tls-ca"))
        channel = grpc.secure_channel(address, trusted, _OPTIONS)
    else:
        channel = grpc.insecure_channel(address, _OPTIONS)
    try:
        with channel:
            yield admin_pb2_grpc.AdminStub(grpc.intercept_channel(channel, _SendToken(token)) if token else channel)
    except grpc.RpcError as error:
        raise _explain(error, address, tls=bool(target.ca_file)) from None


class _SendToken(grpc.UnaryUnaryClientInterceptor):
    def __init__(self, token: str) -> None:
        self._metadata = (("authorization", f"Bearer {token}"),)

    def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return continuation(client_call_details._replace(metadata=self._metadata), request)


def _explain(error: grpc.RpcError, address: str, tls: bool) -> TidegateError:
    code = error.code()
    details = error.details() or ""
    if code == grpc.StatusCode.UNAVAILABLE and "refused" in details:
        return NobodyListens(f"no controller answers at {address}; start one with `tidegate serve`, or pass --admin")
    if code == grpc.StatusCode.UNAVAILABLE:
        hint = "is --tls-ca right for it?" if tls else "if it uses TLS, pass --tls-ca"
        return Unreachable(f"no controller answers at {address}; {hint}\n{details}")
    if code == grpc.StatusCode.UNAUTHENTICATED:
        return Refusal(f"{address}: {details}; pass --token-file, or set {ADMIN_TOKEN_VARIABLE}")
    if code == grpc.StatusCode.FAILED_PRECONDITION:
        return NotReady(f"{address}: {details}")
    is_refusal = code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED)
    return Refusal(details) if is_refusal else TidegateError(f"{address}: {details}")


def as_json(message: Message) -> dict[str, Any]:
    """Convert a message. Unlike in protobuf's mapping, numbers stay numbers, states are lower-case and zeros stay."""
    plain: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            plain[field.name] = None
        elif isinstance(value, str | int | float | Message):
            plain[field.name] = _plain(field, value)
        else:
            plain[field.name] = [_plain(field, item) for item in value]
    return plain


def _plain(field: Any, value: Any) -> Any:
    if isinstance(value, Timestamp):
        return value.ToJsonString()
    if field.enum_type is not None:
        return field.enum_type.values_by_number[value].name.partition("_")[2].lower()
    return as_json(value) if isinstance(value, Message) else value
