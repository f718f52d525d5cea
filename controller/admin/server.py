"""The admin service, with gRPC's standard health and reflection."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.admin import admin_pb2_grpc, views
from tidegate.controller.deployment import Deployment
from tidegate.controller.errors import NotReady, Refusal, TidegateError
from tidegate.workers import network

SERVICE = pb.DESCRIPTOR.services_by_name["Admin"].full_name
THREADS = 16
DEFAULT_LOG_LINES = 200
STOP_TIMEOUT_S = 300
MAX_DETAIL_CHARS = 2000  # an error's text travels in a header

_CODES = {Refusal: grpc.StatusCode.INVALID_ARGUMENT, NotReady: grpc.StatusCode.FAILED_PRECONDITION}


@contextlib.contextmanager
def admin_server(deployment: Deployment) -> Iterator[None]:
    """Health is SERVING for the admin service while the controller runs, and for "" while the model is served."""
    listen = deployment.config.admin.listen
    server = grpc.server(ThreadPoolExecutor(THREADS), options=[("grpc.so_reuseport", 0)])
    admin_pb2_grpc.add_AdminServicer_to_server(_Admin(deployment), server)
    checker = health.HealthServicer()
    checker.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)

    def publish(state: str) -> None:
        answer = health_pb2.HealthCheckResponse
        checker.set("", answer.SERVING if state == "ready" else answer.NOT_SERVING)

    publish(deployment.state)
    deployment.state_listeners.append(publish)
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        network.try_bind(listen)  # gRPC's own error does not give the cause
        server.add_insecure_port(str(listen))
    except (OSError, RuntimeError) as error:
        raise TidegateError(f"admin.listen: cannot listen on {listen}; is another Tidegate there? {error}") from error
    server.start()
    try:
        yield
    finally:
        server.stop(grace=2).wait()


@contextlib.contextmanager
def _as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except TidegateError as error:
        context.abort(_CODES.get(type(error), grpc.StatusCode.ABORTED), str(error)[:MAX_DETAIL_CHARS])


class _Admin(admin_pb2_grpc.AdminServicer):
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    def GetStatus(self, request: pb.GetStatusRequest, context: grpc.ServicerContext) -> pb.Status:
        return views.status(self._deployment)

    def GetBudget(self, request: pb.GetBudgetRequest, context: grpc.ServicerContext) -> pb.Budget:
        with _as_status(context):
            deployment = self._deployment
            if deployment.budget is None or deployment.report is None:
                raise self._not_ready("there is no budget yet")
            return views.budget(deployment.budget, deployment.report, deployment.report_path, deployment.node_of)

    def ListEvents(self, request: pb.ListEventsRequest, context: grpc.ServicerContext) -> pb.ListEventsResponse:
        return pb.ListEventsResponse(events=map(views.event, self._deployment.events.all()))

    def GetLogs(self, request: pb.GetLogsRequest, context: grpc.ServicerContext) -> pb.GetLogsResponse:
        group, layout = self._deployment.group, self._deployment.config.layout
        with _as_status(context):
            rank = request.rank if request.HasField("rank") else None
            if rank is not None and rank not in range(layout.tp):
                raise Refusal(f"there is no rank {rank}; allowed: 0 to {layout.tp - 1}")
            if request.lines < 0:
                raise Refusal("lines cannot be negative")
            if group is None or self._deployment.stopped.is_set():
                raise self._not_ready("no engine is running")
            return pb.GetLogsResponse(
                nodes=[
                    pb.NodeLog(node=group.addresses[index], ranks=layout.ranks_of(index), lines=lines)
                    for index, lines in group.logs(request.lines or DEFAULT_LOG_LINES, rank).items()
                ]
            )

    def SetKnobs(self, request: pb.SetKnobsRequest, context: grpc.ServicerContext) -> pb.SetKnobsResponse:
        with _as_status(context):
            if (steering := self._deployment.steering) is None or self._deployment.state != "ready":
                raise self._not_ready("knobs can be set only while it serves")
            knobs = steering.pin({field.name: value for field, value in request.pin.ListFields()}, request.unpin)
            return pb.SetKnobsResponse(knobs=views.knobs(knobs), pinned=sorted(steering.pins))

    def Stop(self, request: pb.StopRequest, context: grpc.ServicerContext) -> pb.StopResponse:
        self._deployment.stop_requested.set()
        if not self._deployment.stopped.wait(STOP_TIMEOUT_S):
            context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, f"still stopping after {STOP_TIMEOUT_S} s")
        return pb.StopResponse(pid=os.getpid())

    def _not_ready(self, why: str) -> NotReady:
        return NotReady(f"the deployment is {self._deployment.state} ({self._deployment.detail}); {why}")
