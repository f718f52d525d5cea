"""Who may call the admin API: whoever has the token, or with no token the controller's own user."""

import hmac
from collections.abc import Callable
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health

from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.admin import peers

SERVICE = pb.DESCRIPTOR.services_by_name["Admin"].full_name
_FOR_EVERY_USER = ("GetStatus", "GetBudget")  # they show about as much as the metrics, which are open too

Continuation = Callable[[grpc.HandlerCallDetails], Any]


class RequireToken(grpc.ServerInterceptor):
    """Guards all but `Health.Check`, to which a load balancer can give no token."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()

    def intercept_service(self, continuation: Continuation, handler_call_details: grpc.HandlerCallDetails) -> Any:
        scheme, _, token = str(dict(handler_call_details.invocation_metadata).get("authorization", "")).partition(" ")
        known = scheme.lower() == "bearer" and hmac.compare_digest(token.encode(), self._token)
        if known or handler_call_details.method == f"/{health.SERVICE_NAME}/Check":
            return continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)  # as a stream, it waits for no request


def _refuse(requests: object, context: grpc.ServicerContext) -> NoReturn:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "the admin token is missing or wrong")


class RequireOwnUser(grpc.ServerInterceptor):
    """Guards the admin service on a loopback port. Root counts as the controller's own user."""

    def __init__(self, port: int) -> None:
        self._port = port

    def intercept_service(self, continuation: Continuation, handler_call_details: grpc.HandlerCallDetails) -> Any:
        handler = continuation(handler_call_details)
        service, _, method = handler_call_details.method.removeprefix("/").partition("/")
        if handler is None or service != SERVICE or method in _FOR_EVERY_USER:
            return handler

        def guarded(request: object, context: grpc.ServicerContext) -> Any:
            if not peers.is_own_user(int(context.peer().rpartition(":")[2]), self._port):
                reason = f"only the user who runs the controller may call {method}; to let others, set admin.token_file"
                context.abort(grpc.StatusCode.PERMISSION_DENIED, reason)
            return handler.unary_unary(request, context)

        return grpc.unary_unary_rpc_method_handler(guarded, handler.request_deserializer, handler.response_serializer)
