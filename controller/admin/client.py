"""The command line's end of the admin API."""

import contextlib
from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from tidegate.controller.admin import admin_pb2_grpc
from tidegate.controller.errors import Refusal, TidegateError
from tidegate.controller.units import parse_address

_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]


class Unreachable(TidegateError):
    pass


@contextlib.contextmanager
def admin_client(address: str) -> Iterator[admin_pb2_grpc.AdminStub]:
    try:
        target = parse_address(address)
    except ValueError as error:
        raise Refusal(f"--admin: {error}") from None
    try:
        with grpc.insecure_channel(str(target), _OPTIONS) as channel:
            yield admin_pb2_grpc.AdminStub(channel)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            raise Unreachable(
                f"no controller answers at {target}; start one with `tidegate serve`, or pass --admin"
            ) from None
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            raise Refusal(error.details() or "") from None
        raise TidegateError(f"{target}: {error.details()}") from None


def as_json(message: Message) -> dict[str, Any]:
    """Unlike protobuf's own mapping: numbers stay numbers, states are lower-case words, and zeros are kept."""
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
