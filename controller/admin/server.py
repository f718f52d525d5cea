"""The admin service, with gRPC's standard health and reflection."""

import contextlib
import os
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.admin import admin_pb2_grpc, fleet_views, views
from tidegate.controller.admin.guards import SERVICE, RequireOwnUser, RequireToken
from tidegate.controller.config.credentials import Credentials
from tidegate.controller.config.entries import base_of, base_of_name, index_of
from tidegate.controller.errors import NotReady, Refusal, TidegateError
from tidegate.controller.fleet.pinning import set_on_all
from tidegate.controller.fleet.roster import Roster, state_of
from tidegate.controller.replica.parts import Parts
from tidegate.controller.state.board import Board
from tidegate.controller.state.commands import Commands, Wanted
from tidegate.controller.tuning.service import TuningService
from tidegate.workers.node import network
from tidegate.workers.spec import Address

MAX_WAITING = 64
_WAITING_METHODS = ("GetLogs", "GetReport", "SetKnobs", "Stop")
THREADS = MAX_WAITING * (len(_WAITING_METHODS) + 1)  # each is made only when all others are busy
DEFAULT_LOG_LINES = 200
CHANGE_TIMEOUT_S = 300
MAX_REQUEST_BYTES = 4 << 20
MAX_DETAIL_BYTES = 2000  # an error's text travels in a header

_CODES = {Refusal: grpc.StatusCode.INVALID_ARGUMENT, NotReady: grpc.StatusCode.FAILED_PRECONDITION}


@contextlib.contextmanager
def admin_server(
    listen: Address,
    credentials: Credentials,
    board: Board,
    commands: Commands,
    tuning: TuningService,
    roster: Roster | None = None,
) -> Iterator[None]:
    """Health is SERVING for the admin service while the controller runs, and for "" while the model is served."""
    roster = roster or Roster()
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_REQUEST_BYTES)]
    guard = RequireToken(credentials.token) if credentials.token else RequireOwnUser(listen.port)
    server = grpc.server(ThreadPoolExecutor(THREADS), interceptors=[guard], options=options)
    admin_pb2_grpc.add_AdminServicer_to_server(_Admin(board, commands, tuning, roster), server)
    checker = health.HealthServicer()
    checker.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)

    publishing = threading.Lock()

    def publish() -> None:
        answer = health_pb2.HealthCheckResponse
        with publishing:
            is_ready = state_of(roster.snapshots(board.snapshot)) == "ready"
            checker.set("", answer.SERVING if is_ready else answer.NOT_SERVING)

    roster.on_state = publish
    board.on_state(lambda _: publish())
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        network.try_bind(listen)  # gRPC's own error does not give the cause
        if credentials.key_and_certificate:
            server.add_secure_port(str(listen), grpc.ssl_server_credentials([credentials.key_and_certificate]))
        else:
            server.add_insecure_port(str(listen))
    except (OSError, RuntimeError) as error:
        raise TidegateError(f"admin.listen: cannot listen on {listen}; is another Tidegate there? {error}") from error
    server.start()
    if credentials.exposed:
        board.events.add("warning", f"the admin API on {listen} has no TLS, so its token travels in the clear")
    try:
        yield
    finally:
        server.stop(grace=2).wait()


def _require_replica(number: int, numbers: Collection[int]) -> None:
    if number not in numbers:
        raise Refusal(f"there is no replica {number}; allowed: {', '.join(map(str, sorted(numbers)))}")


class _Admin(admin_pb2_grpc.AdminServicer):
    def __init__(self, board: Board, commands: Commands, tuning: TuningService, roster: Roster) -> None:
        self._roster = roster
        self._board = board
        self._commands = commands
        self._tuning = tuning
        self._slots = {method: threading.Semaphore(MAX_WAITING) for method in _WAITING_METHODS}

    def GetStatus(self, request: pb.GetStatusRequest, context: grpc.ServicerContext) -> pb.Status:
        with self._as_status(context):
            snapshots = self._roster.snapshots(self._board.snapshot)
            asked = request.replica if request.HasField("replica") else None
            if snapshots[0].identity.models and not request.model and asked is None:
                return fleet_views.of_all_models(snapshots, self._roster.rollout)
            if replicas := {index: parts.board.snapshot for index, parts in self._of_model(request.model).items()}:
                _require_replica(request.replica, replicas)
                return fleet_views.of_model(replicas, snapshots[0], self._roster.rollout, asked)
            _require_replica(request.replica, snapshots)
            return fleet_views.status(snapshots, self._roster.rollout, asked)

    def GetBudget(self, request: pb.GetBudgetRequest, context: grpc.ServicerContext) -> pb.Budget:
        with self._as_status(context):
            now = self._replica(request.replica, request.model)[0].snapshot
            if (shown := now.shown_budget) is None or now.sized is None:
                unbudgeted = now.engine.capabilities and not now.engine.capabilities.budgets
                raise NotReady(
                    "there is no budget: the engine sizes its own KV cache" if unbudgeted else "there is no budget yet"
                )
            return views.budget(shown, now.sized.report, now.sized.report_path, now.node_of)

    def GetBootReport(self, request: pb.GetBootReportRequest, context: grpc.ServicerContext) -> pb.BootReport:
        with self._as_status(context):
            sized = self._replica(request.replica, request.model)[0].snapshot.sized
            if sized is None or not sized.report_path:
                raise NotReady("it has saved no boot report; an engine that sizes its own KV cache has none")
            try:
                return pb.BootReport(file=Path(sized.report_path).read_bytes())
            except OSError as error:
                raise TidegateError(f"{sized.report_path}: {error.strerror}") from error

    def ListEvents(self, request: pb.ListEventsRequest, context: grpc.ServicerContext) -> pb.ListEventsResponse:
        return pb.ListEventsResponse(events=map(views.event, self._board.events.all()))

    def GetLogs(self, request: pb.GetLogsRequest, context: grpc.ServicerContext) -> pb.GetLogsResponse:
        with self._waiting("GetLogs", context), self._as_status(context):
            board, commands = self._replica(request.replica, request.model)
            now = board.snapshot
            workers = commands.workers
            rank = request.rank if request.HasField("rank") else None
            layout = now.identity.layout
            if rank is not None and rank not in range(layout.world_size):
                raise Refusal(f"there is no rank {rank}; allowed: 0 to {layout.world_size - 1}")
            if request.lines < 0:
                raise Refusal("lines cannot be negative")
            if workers is None or workers.layout != layout or self._commands.stopped.is_set():
                raise NotReady("no engine is running")
            nodes = workers.logs(request.lines or DEFAULT_LOG_LINES, rank, request.after)
            return pb.GetLogsResponse(nodes=map(views.node_log, nodes))

    def GetReport(self, request: pb.GetReportRequest, context: grpc.ServicerContext) -> pb.Report:
        with self._waiting("GetReport", context), self._as_status(context):
            is_of_all = not (request.model or request.replica)
            commands = self._commands if is_of_all else self._replica(request.replica, request.model)[1]
            if (report := commands.report) is None:
                raise NotReady("there is nothing to report yet")
            return pb.Report(file=report())

    def SetKnobs(self, request: pb.SetKnobsRequest, context: grpc.ServicerContext) -> pb.SetKnobsResponse:
        with self._waiting("SetKnobs", context), self._as_status(context):
            pin = {field.name: value for field, value in request.pin.ListFields()}
            board, first, others = self._board, self._tuning, dict(self._roster.others)
            if replicas := self._of_model(request.model):
                lead = replicas.pop(0)
                board, first, others = lead.board, lead.tuning, replicas
            change = set_on_all(first, others, pin, list(request.unpin), CHANGE_TIMEOUT_S)
            tuning = board.snapshot.tuning
            return pb.SetKnobsResponse(
                knobs=views.knobs(change.knobs) if change.knobs else None,
                pinned=change.pinned,
                warnings=change.warnings,
                idle_knobs=tuning.idle_knobs if tuning else (),
            )

    def Restart(self, request: pb.RestartRequest, context: grpc.ServicerContext) -> pb.RestartResponse:
        with self._as_status(context):
            is_of_one = request.HasField("replica")
            if self._board.snapshot.identity.models and not is_of_one:
                return self._restart_models(request)
            board, commands = self._replica(request.replica, request.model)
            now = board.snapshot
            if now.is_idle:
                raise NotReady(f"{now.identity.model_name} is stopped, and boots for its next request")
            if now.state == "failed" and now.identity.replica:
                raise NotReady(f"replica {request.replica} has given up; a restart of all starts it anew")
            if now.state in ("stopping", "failed") or not now.history.device:
                raise NotReady("there is nothing to restart")
            if self._roster.restart_all and not is_of_one:
                self._roster.restart_all(request.cold, None)
            else:
                commands.ask_restart(request.cold)
            return pb.RestartResponse(generation=now.history.generation + 1)

    def Apply(self, request: pb.ApplyRequest, context: grpc.ServicerContext) -> pb.ApplyResponse:
        with self._as_status(context):
            if (apply := self._commands.apply) is None:
                raise NotReady("there is nothing to apply a config to yet")
            applied = apply(Wanted(request.config, request.folder, dict(request.files), request.dry_run))
            return views.applied(applied, self._board.snapshot.history.generation)

    def Stop(self, request: pb.StopRequest, context: grpc.ServicerContext) -> pb.StopResponse:
        self._commands.stop.set()
        with self._waiting("Stop", context):
            timeout_s = CHANGE_TIMEOUT_S + self._board.snapshot.identity.drain_s
            if not self._commands.stopped.wait(timeout_s):
                context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, f"still stopping after {timeout_s:g} s")
        return pb.StopResponse(pid=os.getppid())

    def _restart_models(self, request: pb.RestartRequest) -> pb.RestartResponse:
        if self._roster.restart_all is None or self._commands.stop.is_set():
            raise NotReady("there is nothing to restart")
        first = self._of_model(request.model)[0].board.snapshot if request.model else None
        self._roster.restart_all(request.cold, first.identity.replica if first else None)
        return pb.RestartResponse(generation=first.history.generation + 1 if first and first.state != "failed" else 1)

    def _of_model(self, name: str) -> dict[int, Parts]:
        """Return the replicas of an entry of `models` by their own numbers. Without `models`, return none."""
        names = self._board.snapshot.identity.models
        if name and not names:
            raise Refusal(f"there is no model {name}, since the config has no `models`")
        if not names:
            return {}
        if not name and len(names) > 1:
            raise Refusal(f"this is for one model; name one with --model: {', '.join(names)}")
        base = base_of_name(name or names[0])
        replicas = {index_of(number): parts for number, parts in self._roster.others.items() if base_of(number) == base}
        if 0 in replicas:
            return replicas
        if name and name not in names:
            raise Refusal(f"there is no model {name}; known: {', '.join(names)}")
        raise NotReady(f"{name or names[0]} is not placed yet")

    def _replica(self, number: int, model: str) -> tuple[Board, Commands]:
        if replicas := self._of_model(model):
            _require_replica(number, replicas)
            return replicas[number].board, replicas[number].commands
        others = self._roster.others
        _require_replica(number, {0, *others})
        return (others[number].board, others[number].commands) if number else (self._board, self._commands)

    @contextlib.contextmanager
    def _waiting(self, method: str, context: grpc.ServicerContext) -> Iterator[None]:
        """Bound the calls that wait for the engine, so that threads are left to answer the others at once."""
        if not self._slots[method].acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{MAX_WAITING} calls of {method} are waiting already")
        try:
            yield
        finally:
            self._slots[method].release()

    @contextlib.contextmanager
    def _as_status(self, context: grpc.ServicerContext) -> Iterator[None]:
        try:
            yield
        except TidegateError as error:
            message = str(error)
            if isinstance(error, NotReady):
                now = self._board.snapshot
                message = f"the deployment is {now.state} ({now.detail}); {message}"
            detail = self._board.events.scrub(message).encode(errors="replace")[:MAX_DETAIL_BYTES]
            context.abort(_CODES.get(type(error), grpc.StatusCode.ABORTED), detail.decode(errors="ignore"))
