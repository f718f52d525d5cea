"""Have a model that gives way sleep, so that its next turn takes no boot.

Its ranks keep their processes and graphs. They give up the KV cache, and move the weights to the host if that frees
the GPU's memory and the host has room.
"""

import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from tidegate.adapters.protocol.messages import Asleep, Knobs, Sample, Sleep, WakeUp
from tidegate.adapters.protocol.weights import MOST_HOST_SHARE
from tidegate.controller.boot.barrier import BootBarrier, Views
from tidegate.controller.budget.chunks import SMALLEST_CHUNK_TOKENS
from tidegate.controller.errors import Interrupted
from tidegate.controller.replica.actions import Done, Outcome
from tidegate.controller.replica.generation import Generation
from tidegate.controller.replica.parts import Parts
from tidegate.controller.replica.turn import Turn
from tidegate.controller.replica.watch import Timeouts
from tidegate.controller.state.snapshot import Engine
from tidegate.controller.tuning.control import version_after


def movable_bytes(sample: Sample) -> int:
    """Return the bytes of a rank's weights that could leave its memory. Only those that are kept can be moved."""
    return sample.weights.size_bytes if sample.weights and sample.reading.source == "cuda" else 0


def hosts_have_room(views: Views, addresses: list[str]) -> bool:
    """Tell whether every host can take its ranks' weights, so that none begins in vain. `addresses` is by worker."""
    needed_bytes = dict.fromkeys(addresses, 0)
    for index, view in views.items():
        needed_bytes[addresses[index]] += sum(movable_bytes(sample) for sample, _ in view.samples.values())
    return all(
        needed_bytes[addresses[index]] <= MOST_HOST_SHARE * view.host_available_bytes for index, view in views.items()
    )


class Nap:
    """One generation's time between two turns."""

    def __init__(self, parts: Parts, generation: Generation, turn: Turn, timeouts: Timeouts) -> None:
        assert generation.booted is not None
        self._parts = parts
        self._board = parts.board
        self._generation = generation
        self._group = generation.group
        self._booted = generation.booted
        self._turn = turn
        self._timeout_s = timeouts.stall_s  # for falling asleep, and again for waking
        self._boot_timeout_s = timeouts.boot_s

    def take(self) -> Outcome:
        """Return once the generation can serve again. After any error it must be ended, and the turn knows that."""
        try:
            knobs = self._fall_asleep()
            self._turn.note_asleep()
            self._await_turn()
            self._wake(knobs)
        except BaseException:
            self._turn.leave(self._turn.leaving_reason or "it cannot sleep on")
            raise
        return Done()

    def _fall_asleep(self) -> Knobs:
        """Return the knobs that the ranks sleep with."""
        board, barrier = self._board, self._new_barrier()
        started = time.monotonic()
        board.post(engine=Engine(self._booted.hellos))  # so that its samples count
        barrier.enter("sleep", "putting it to sleep")
        views = barrier.until(lambda views: len(_samples(views)) == self._group.layout.world_size)
        last = max((sample.knobs for sample in _samples(views)), key=lambda knobs: knobs.version)
        sleep = Sleep(moves_weights=hosts_have_room(views, list(self._group.addresses)))
        knobs = dataclasses.replace(
            last,
            version=version_after(last.version),
            kv_tokens=SMALLEST_CHUNK_TOKENS,
            workspace_bytes=0,
            hold=False,
            sleep=sleep,
        )
        self._group.send(knobs, self._timeout_s)
        barrier.until(lambda views: len(_asleep(views)) == self._group.layout.world_size)
        asleep_at = time.monotonic()
        # Only readings from now on show the neighbours what is free.
        views = barrier.until(lambda views: _oldest_sample_s(views) < time.monotonic() - asleep_at)
        is_moved = all(asleep.has_moved_weights for asleep in _asleep(views))
        place = "in the host's memory" if is_moved else "where they were"
        board.events.add("models", f"it has fallen asleep in {asleep_at - started:.1f} s, with its weights {place}")
        return knobs

    def _await_turn(self) -> None:
        """Its files are looked at while the others make room. If one has changed, it boots anew in that room."""
        looks: list[Future[str]] = []

        def begin_look() -> str:
            looks.append(pool.submit(self._group.change_in_files, self._boot_timeout_s))
            return ""

        pool = ThreadPoolExecutor(1, "files")
        try:
            self._turn.wait(self._pause, begin_look)
        finally:
            pool.shutdown(wait=False)
        if looks:
            self._pause(looks[-1].done)
            if change := looks[-1].result():
                self._turn.leave(change)
                raise Interrupted

    def _pause(self, is_over: Callable[[], bool]) -> None:
        """A sleeper goes before its host runs short."""

        def on_views(views: Views) -> None:
            floor_bytes = max((sample.knobs.floor_bytes for sample in _samples(views)), default=0)
            if any(view.host_available_bytes < floor_bytes for view in views.values()):
                self._turn.leave("the host's memory has run short")
                raise Interrupted

        self._new_barrier().pause(is_over, on_views)

    def _wake(self, sleeping: Knobs) -> None:
        generation, barrier = self._generation, self._new_barrier()
        barrier.enter("waking", "waking it")
        generation.begin(self._group, self._board.snapshot.sized)
        knobs = generation.put_in_service(self._booted).wake(sleeping.version)
        barrier.answer(WakeUp(knobs))
        barrier.until(
            lambda views: min(sample.knobs.version for sample in _samples(views)) >= knobs.version, knobs.version
        )

    def _new_barrier(self) -> BootBarrier:
        return BootBarrier(self._board, self._group, self._timeout_s, self._parts.commands.check, "stall_timeout_s")


def _samples(views: Views) -> list[Sample]:
    return [sample for view in views.values() for sample, _ in view.samples.values()]


def _asleep(views: Views) -> list[Asleep]:
    return [question for view in views.values() for question in view.questions.values() if isinstance(question, Asleep)]


def _oldest_sample_s(views: Views) -> float:
    return max(age_s for view in views.values() for _, age_s in view.samples.values())
