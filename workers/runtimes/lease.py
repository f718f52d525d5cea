"""A hold on prefills lasts only while the controller renews it, so that a lost controller cannot stop the serving."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator

from tidegate.adapters.protocol.messages import Knobs
from tidegate.workers.spec import LaunchError

LEASE_S = 10


class HoldLease:
    def __init__(self, deliver: Callable[[Knobs], None], lease_s: float = LEASE_S) -> None:
        self._deliver = deliver
        self._lease_s = lease_s
        self._latest: Knobs | None = None
        self._expires_at = 0.0
        self._in_flight: list[Knobs] = []

    def note(self, knobs: Knobs) -> None:
        """Call this with all knobs that go to the engine."""
        if self._latest is None or knobs.version > self._latest.version:
            self._latest = knobs
            self.renew()
            if knobs.hold:
                threading.Thread(target=self._expire, args=(knobs,), name="hold-lease", daemon=True).start()

    @contextlib.contextmanager
    def delivering(self, knobs: Knobs) -> Iterator[None]:
        """Knobs wait for the running step, however long that is, so the lease starts once they have arrived."""
        self._in_flight.append(knobs)
        self.note(knobs)
        try:
            yield
        finally:
            self.renew()
            self._in_flight.remove(knobs)

    def renew(self) -> None:
        self._expires_at = time.monotonic() + self._lease_s

    def cancel(self) -> None:
        self._latest = None

    def _expire(self, held: Knobs) -> None:
        while self._latest is held:
            time.sleep(self._lease_s / 20)
            if time.monotonic() > self._expires_at and self._latest is held and not self._in_flight:
                with contextlib.suppress(LaunchError):  # then try again
                    self._deliver(dataclasses.replace(held, version=held.version + 1, hold=False))
                    return
