"""A rank's loads and stores. Threads of their own wait for the disk, and the engine's thread never does."""

import contextlib
import functools
import mmap
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from tidegate.adapters.disk import block_file
from tidegate.adapters.disk.copier import Copier
from tidegate.adapters.disk.folder import Folder
from tidegate.adapters.disk.orders import Fault, Key, Listing, Orders, Outcome
from tidegate.adapters.disk.pace import Pace

READERS = 8
SPARE_BUFFERS = 7  # for blocks that must leave the cache before the writer gets to them
HOST_BUFFERS = READERS + SPARE_BUFFERS + 1
LEAST_READ_BYTES_PER_S = 20 << 20
LEAST_WRITE_BYTES_PER_S = 2 << 20
LOAD_TIMEOUT_S = 60
OPEN_TIMEOUT_S = 60
CLEAR_TIMEOUT_S = 2

Result = TypeVar("Result")
Task = Callable[[memoryview], None]  # it gets the buffer of its thread


class Run(NamedTuple):
    """The blocks of a ticket that belong to one group."""

    group: int
    keys: Sequence[Key]
    blocks: Sequence[int]


@dataclass(eq=False)
class _Batch:
    """As many blocks as a buffer holds."""

    run: Run
    buffer: memoryview | None = None  # of a store, once the blocks have been copied into it


@dataclass(eq=False)
class _Job:
    number: int
    is_load: bool
    await_steps: Callable[[], None]  # those launched before it, which may still use its blocks
    batches: set[_Batch] = field(default_factory=set)  # that are not done
    started_at: float = field(default_factory=time.monotonic)
    is_over: bool = False


class Transfers:
    """Each ticket gets one outcome. From then on, no thread touches its blocks in the cache."""

    def __init__(self, folder: Folder, copier: Copier) -> None:
        self._folder = folder
        self._copier = copier
        self._cache_lock = threading.RLock()  # for a copy, and for the end of a job
        self._jobs: dict[int, _Job] = {}
        self._outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._read_pace = Pace(LEAST_READ_BYTES_PER_S)
        self._write_pace = Pace(LEAST_WRITE_BYTES_PER_S)
        self._spare_buffers = [self._new_buffer() for _ in range(SPARE_BUFFERS)]
        self._reads = self._start_threads("tidegate-disk-reader", READERS)
        self._changes = self._start_threads("tidegate-disk-writer", 1)  # one, so that they keep their order

    def open(self) -> Listing:
        listing = self._change(self._folder.open)
        self._change(self._folder.sweep)
        try:
            return listing.result(OPEN_TIMEOUT_S)
        except OSError as error:
            return Listing(problem=str(error) or f"{self._folder.path} was not listed in {OPEN_TIMEOUT_S} s")

    def clear(self) -> str:
        """End all jobs and discard all files. Return why that has not been done by now, or nothing."""
        for job in list(self._jobs.values()):
            self._end(job, Fault.DROPPED)
        cleared = self._change(self._folder.clear)
        self._change(self._folder.sweep)
        try:
            cleared.result(CLEAR_TIMEOUT_S)
        except OSError as error:
            return str(error) or str(Fault.SLOW)
        return ""

    def obey(self, orders: Orders) -> None:
        self._change(functools.partial(self._folder.publish, orders.publish))
        self._change(functools.partial(self._folder.remove, orders.remove))

    def load(self, number: int, runs: Sequence[Run]) -> None:
        job = _Job(number, True, self._copier.mark())
        for batch in self._begin(job, runs):
            self._reads.put(functools.partial(self._read, job, batch))

    def store(self, number: int, runs: Sequence[Run]) -> None:
        job = _Job(number, False, self._copier.mark())
        for batch in self._begin(job, runs):
            self._changes.put(functools.partial(self._write, job, batch))

    def let_go(self, numbers: Collection[int]) -> None:
        """Leave the blocks of those tickets alone from now on. A store goes on if spare buffers can hold its rest."""
        with self._cache_lock:
            for job in filter(None, map(self._jobs.get, numbers)):
                in_cache = [batch for batch in job.batches if batch.buffer is None]
                if job.is_load or len(in_cache) > len(self._spare_buffers):
                    self._end(job, Fault.DROPPED)
                    continue
                job.await_steps()
                for batch in in_cache:
                    with self._ending_on_error(job):
                        self._copy_out(job, batch, self._spare_buffers.pop())

    def let_go_of_stores(self) -> None:
        self.let_go([job.number for job in list(self._jobs.values()) if not job.is_load])

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which no other thread touches the cache."""
        return self._cache_lock

    def take_outcomes(self) -> list[Outcome]:
        """Also give up the jobs of a direction that is too slow, and loads that have taken too long."""
        now = time.monotonic()
        for is_load in (True, False):
            jobs = self._jobs_of(is_load)
            crawls = bool(jobs) and self._pace_of(is_load).is_too_slow()
            for job in jobs:
                if crawls or (is_load and now - job.started_at > LOAD_TIMEOUT_S):
                    self._end(job, Fault.SLOW)
        return [self._outcomes.get() for _ in range(self._outcomes.qsize())]

    def _begin(self, job: _Job, runs: Sequence[Run]) -> list[_Batch]:
        batches = []
        for group, keys, blocks in runs:
            count = self._copier.buffer_bytes // block_file.size_bytes(self._copier.block_bytes[group])
            starts = range(0, len(keys), count)
            batches += [_Batch(Run(group, keys[at : at + count], blocks[at : at + count])) for at in starts]
        if not self._jobs_of(job.is_load):
            self._pace_of(job.is_load).restart()
        job.batches.update(batches)
        self._jobs[job.number] = job
        if not batches:
            self._end(job)
        return batches

    def _read(self, job: _Job, batch: _Batch, buffer: memoryview) -> None:
        with self._ending_on_error(job):
            self._move_files(job, batch.run, buffer, self._folder.read)
            with self._at_cache(job):
                if not job.is_over:
                    self._copier.copy_in(batch.run.group, batch.run.blocks, buffer)
            self._count_done(job, batch)

    def _write(self, job: _Job, batch: _Batch, own_buffer: memoryview) -> None:
        with self._ending_on_error(job):
            with self._at_cache(job):
                if batch.buffer is None:
                    self._copy_out(job, batch, own_buffer)
            self._move_files(job, batch.run, batch.buffer or own_buffer, self._folder.write)
            self._count_done(job, batch)
        if batch.buffer is not None and batch.buffer is not own_buffer:
            self._spare_buffers.append(batch.buffer)

    @contextlib.contextmanager
    def _at_cache(self, job: _Job) -> Iterator[None]:
        """Wait for the job's steps, and for any other copy or a resize."""
        with self._pace_of(job.is_load).stopped():
            job.await_steps()
            with self._cache_lock:
                yield

    def _copy_out(self, job: _Job, batch: _Batch, buffer: memoryview) -> None:
        batch.buffer = buffer
        if not job.is_over and not self._copier.copy_out(batch.run.group, batch.run.blocks, buffer):
            self._end(job, Fault.NAN)

    def _move_files(
        self, job: _Job, run: Run, buffer: memoryview, move: Callable[[Key, memoryview, int], None]
    ) -> None:
        block_bytes = self._copier.block_bytes[run.group]
        slot_bytes = block_file.size_bytes(block_bytes)
        for index, key in enumerate(run.keys):
            if job.is_over:
                return
            move(key, buffer[index * slot_bytes : (index + 1) * slot_bytes], block_bytes)
            self._pace_of(job.is_load).count(slot_bytes)

    def _count_done(self, job: _Job, batch: _Batch) -> None:
        with self._cache_lock:
            job.batches.remove(batch)
            if not job.batches:
                self._end(job)

    def _end(self, job: _Job, fault: Fault | None = None, detail: str = "") -> None:
        with self._cache_lock:
            if not job.is_over:
                job.is_over = True
                del self._jobs[job.number]
                self._outcomes.put(Outcome(job.number, fault, detail))

    @contextlib.contextmanager
    def _ending_on_error(self, job: _Job) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a thread that died of it would leave a request waiting
            self._end(job, Fault.DISK, str(error))

    def _jobs_of(self, is_load: bool) -> list[_Job]:
        return [job for job in list(self._jobs.values()) if job.is_load == is_load]

    def _pace_of(self, is_load: bool) -> Pace:
        return self._read_pace if is_load else self._write_pace

    def _change(self, change: Callable[[], Result]) -> Future[Result]:
        """Have the writer make a change to the folder, after all that it has been given so far."""
        result: Future[Result] = Future()

        def run(_: memoryview) -> None:
            try:
                result.set_result(change())
            except OSError as error:
                result.set_exception(error)

        self._changes.put(run)
        return result

    def _new_buffer(self) -> memoryview:
        return memoryview(mmap.mmap(-1, self._copier.buffer_bytes, flags=mmap.MAP_PRIVATE))

    def _start_threads(self, name: str, count: int) -> queue.SimpleQueue[Task]:
        """They are daemons, unlike an executor's, so that one that hangs on the disk does not hold up an exit."""
        tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()

        def work(buffer: memoryview) -> None:
            while True:
                tasks.get()(buffer)

        for _ in range(count):
            threading.Thread(target=work, args=(self._new_buffer(),), name=name, daemon=True).start()
        return tasks
