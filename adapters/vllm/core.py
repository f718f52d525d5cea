"""The scheduler's process: it ends the ranks' boot, sets the context, and takes the knobs between two steps."""

import contextlib
import dataclasses
import logging
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tidegate.adapters.nans.ladder import Ladder
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.protocol.keeping import Adoption
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.messages import Go, Knobs, Proceed, decode, encode
from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.protocol.wire import restore
from tidegate.adapters.resizing.resizer import Resizer
from tidegate.adapters.vllm import block_pool, builds, targets, weights
from tidegate.adapters.vllm.disk.tier import DiskTier
from tidegate.adapters.vllm.keeping import adoption
from tidegate.adapters.vllm.keeping.publisher import Publisher, on_ranks
from tidegate.adapters.vllm.nans import NanCheck
from tidegate.adapters.vllm.scheduling import Scheduling

IDLE_LOOK_S = 0.05
_KNOBS = object()  # our kind of entry in the scheduler's input queue
_QUEUE_LOG = "vllm.distributed.device_communicators.shm_broadcast"  # it warns each minute of a rank that is silent


class Core:
    _go: Go

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._scheduling: Scheduling | None = None
        self._resizer: Resizer | None = None
        self._publisher: Publisher | None = None
        self._disk: DiskTier | None = None

    def knob_hooks(self) -> Hooks:
        return {targets.BUSY_LOOP: self._run, targets.DP_BUSY_LOOP: self._run, targets.HANDLE_REQUEST: self._handle}

    def init_caches(self, init_caches: Callable[..., Any], core: Any, vllm_config: Any) -> Any:
        """The last moment to lower the context: the scheduler and the API server read it once, right after."""
        caches = init_caches(core, vllm_config)
        its_tokens = builds.cache_tokens(vllm_config, caches)
        go = self._go = restore(Go, core.collective_rpc("tidegate_confirm", args=(its_tokens,))[0])
        if Lever.KV in go.levers and go.context_tokens < vllm_config.model_config.max_model_len:
            vllm_config.model_config.max_model_len = go.context_tokens
            core.collective_rpc("update_max_model_len", args=(go.context_tokens,))
        return caches

    def _run(self, busy_loop: Callable[..., None], core: Any) -> None:
        if not self._settings.keep.why_not and Lever.RESIZE in self._go.levers:
            self._publisher = adoption.adopt(core)
        if not self._settings.weights.why_not:
            weights.watch_for_updates(core)
        disk = self._disk = DiskTier(core) if self._settings.disk else None
        if Lever.RESIZE in self._go.levers:
            self._resizer = block_pool.resizer(core, self._go.knobs)
            self._resizer.step()  # an idle scheduler takes no step
        if Lever.CHUNKS in self._go.levers:
            self._scheduling = Scheduling(core.scheduler, self._go.knobs, self._resizer, self._go.levers, disk)
            core.scheduler.schedule = self._scheduling.schedule
        if all(core.collective_rpc("tidegate_checks_for_nan")):
            check = NanCheck(core, Ladder(self._settings.follows_wrong_answers))
            core.scheduler.update_from_output = check.update_from_output
        if disk and not self._go.is_standby:  # its files are the serving generation's until then
            disk.open()
        path = self._settings.knob_socket_path(builds.dp_rank(core.vllm_config))
        listener = socket.create_server(path, family=socket.AF_UNIX)
        Path(path).chmod(0o666)  # a container's user may not be the worker's; the folder is private
        threading.Thread(target=_listen, args=(listener, core), name="tidegate-knobs", daemon=True).start()
        busy_loop(core)

    def _handle(self, handle: Callable[..., None], core: Any, request_type: Any, request: Any) -> None:
        if request_type is not _KNOBS:
            handle(core, request_type, request)
            return
        if request.parks:
            request = self._stand_by(core)
        elif request.sleep and core.has_work():  # such as writes to the disk
            threading.Timer(IDLE_LOOK_S, core.input_queue.put_nowait, [(_KNOBS, request)]).start()
            return
        elif request.sleep:
            assert self._resizer is not None
            request = self._resizer.sleep(
                request, lambda knobs: _wait_in(core, "tidegate_sleep", dataclasses.asdict(knobs))
            )
        if self._scheduling and request.version > self._scheduling.knobs.version:
            self._scheduling.knobs = request
        if self._resizer:  # first, so that a sample with these knobs says what has come of them
            self._resizer.apply(request)
        # The call queues up with the steps, so every rank takes it between the same two.
        paused = hasattr(core, "is_scheduler_paused") and core.is_scheduler_paused()  # as in sleep
        # A load from the disk has its own deadline, and must not pass for a stall.
        awaits_disk = self._settings.disk is not None and builds.awaits_only_loads(core.scheduler)
        work_waits = core.scheduler.has_unfinished_requests() and not (paused or awaits_disk)
        core.collective_rpc("tidegate_apply", args=(dataclasses.asdict(request), work_waits))

    def _stand_by(self, core: Any) -> Knobs:
        """Sleep until this generation takes over, adopt the kept cache, and return the first knobs."""
        assert self._resizer is not None
        if not core.scheduler.reset_prefix_cache():
            raise RuntimeError("a standby has requests of its own, so it cannot give its scratch cache up")
        knobs = _wait_in(core, "tidegate_park")
        self._resizer.start_over(knobs)
        if self._publisher:
            adoption.adopt(core, self._publisher)
        else:
            on_ranks(core, "adopt", [], [], [], Adoption())
        if self._disk:
            self._disk.open()
        return knobs


def _wait_in(core: Any, method: str, *arguments: object) -> Knobs:
    """Call the ranks, which answer only once they are to serve, with their first knobs."""
    logging.getLogger(_QUEUE_LOG).disabled = True
    knobs = restore(Knobs, core.collective_rpc(method, args=arguments)[0])
    logging.getLogger(_QUEUE_LOG).disabled = False
    return knobs


def _listen(listener: socket.socket, core: Any) -> None:
    while True:
        link, _ = listener.accept()
        with link, link.makefile("rb") as lines, contextlib.suppress(OSError, ValueError):
            if isinstance(knobs := decode(lines.readline()), Knobs):
                core.input_queue.put_nowait((_KNOBS, knobs))  # this also wakes an idle scheduler
                link.sendall(encode(Proceed()))
