"""What the gateway's line knows of one request."""

import asyncio
import contextlib
import enum
import functools
import itertools
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from tidegate.workers.gateway.directions import LaunchId, Upstream
from tidegate.workers.gateway.prefixes import Mark

_arrivals = itertools.count()


class Cut(Exception):
    """The generation is over."""


class Ending(enum.Enum):
    """How a request's run on one generation has ended."""

    SERVED = enum.auto()
    NOT_RUN = enum.auto()  # it did not reach the engine, or was turned down
    CUT = enum.auto()  # the engine is dying, or is gone
    GIVEN_UP = enum.auto()  # its client has hung up, or it has failed on an engine that seemed well


@dataclass(eq=False)
class Ticket:
    """One request's place in the line."""

    harmless: bool = False  # it runs no model
    digest: Callable[[], bytes] = bytes
    find_marks: Callable[[], list[Mark]] = list
    progress: Callable[[], int] = lambda: 0  # it rises with each token that its client gets
    is_read: Callable[[], bool] = lambda: True  # its client takes what it is sent
    cut: Callable[[], None] = lambda: None  # ends its present run
    arrival: int = field(default_factory=lambda: next(_arrivals))
    begun_on: Upstream | None = None  # its client has got events from there
    follows_cut: bool = False  # a run before its latest was cut
    # These are of its latest run.
    launch: LaunchId | None = None
    progress_before: int = 0
    on_probation: bool = False
    ending: Ending = Ending.GIVEN_UP  # as it would be if the run ended now

    @functools.cached_property
    def content(self) -> bytes:
        """This is the same for a request that is sent anew. Few requests are ever asked for it."""
        return self.digest()

    @functools.cached_property
    def marks(self) -> list[Mark]:
        """Only a choice between replicas needs these."""
        return self.find_marks()

    @property
    def has_progressed(self) -> bool:
        return self.progress() > self.progress_before

    @contextlib.asynccontextmanager
    async def until_cut(self) -> AsyncIterator[None]:
        """A call of `cut` interrupts the block with `Cut`, unless the engine has given all of the answer."""

        def cut() -> None:
            if self.ending is not Ending.SERVED and not deadline.expired():
                deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                self.cut = cut
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            self.ending = Ending.CUT
            raise Cut from None
        finally:
            self.cut = lambda: None
