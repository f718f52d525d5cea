"""What the gateway knows of each replica, and the choice of one for a request."""

import collections
from collections.abc import Sequence

from tidegate.workers.gateway.directions import Load, Upstream
from tidegate.workers.gateway.prefixes import Prefixes
from tidegate.workers.gateway.probation import Probation
from tidegate.workers.gateway.tickets import Ticket

# A replica's cost for a request is counted in bytes of prompt that stand before the request's first token.
MISS_WEIGHT = 4  # a prefix that is computed again also delays others, and takes cache on two replicas
RUNNING_BYTES = 1 << 10  # for each request that runs there
FULL_CACHE_USAGE = 0.9


class Lane:
    """The way to one generation of one replica."""

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.is_serving = False  # as the controller says
        self.is_reachable = True  # the controller may not know yet that it is not
        self.load = Load(upstream.replica)
        self.running: set[Ticket] = set()
        self.requests_total = 0
        self.probation = Probation()
        # Those that wait for this replica and may go to no other.
        self.suspects: set[Ticket] = set()
        self.line: collections.OrderedDict[Ticket, None] = collections.OrderedDict()
        self._prefixes = Prefixes()
        self._prefilling: dict[Ticket, int] = {}  # with the bytes of its prompt that are new here
        self._sent_bytes = 0  # all that was new here

    @property
    def is_open(self) -> bool:
        return self.is_serving and self.is_reachable

    @property
    def is_full(self) -> bool:
        """Tell whether requests wait there for room in the KV cache."""
        return self.load.queued_requests > 0 and self.load.cache_usage >= FULL_CACHE_USAGE

    def enter(self, ticket: Ticket, remembers_prefix: bool) -> None:
        self.running.add(ticket)
        self.requests_total += not ticket.harmless
        if remembers_prefix and not ticket.harmless:
            new_bytes = self._prefilling[ticket] = self._missing_bytes(ticket)
            self._sent_bytes += new_bytes
            self._prefixes.add(ticket.marks)

    def leave(self, ticket: Ticket) -> None:
        self.running.discard(ticket)
        self._prefilling.pop(ticket, None)
        self.probation.leave(ticket)

    def note_end(self) -> None:
        """Only the first replica is sure to be on this host. Another may have gone with its own, and closed nothing."""
        if self.upstream.replica:
            for ticket in self.running:
                ticket.cut()

    def cost(self, ticket: Ticket) -> tuple[bool, float, int]:
        """Of replicas that cost the same, the one that has cached least is the cheapest."""
        self._prefilling = {other: size for other, size in self._prefilling.items() if not other.has_progressed}
        running_bytes = RUNNING_BYTES * len(self.running) * (1 + self.load.cache_usage)
        waiting_bytes = sum(self._prefilling.values()) + running_bytes
        return self.is_full, MISS_WEIGHT * self._missing_bytes(ticket) + waiting_bytes, self._sent_bytes

    def _missing_bytes(self, ticket: Ticket) -> int:
        marks = ticket.marks
        return marks[-1].size_bytes - self._prefixes.known_bytes(marks) if marks else 0


def choose(lanes: Sequence[Lane], ticket: Ticket) -> Lane:
    """Return the cheapest lane. A stream that has begun keeps to its revision if it can, or else to its model."""
    if len(lanes) == 1 or ticket.harmless:
        return lanes[0]
    if begun := ticket.begun_on:
        of_model = [lane for lane in lanes if lane.upstream.model == begun.model]
        of_revision = [lane for lane in of_model if lane.upstream.revision == begun.revision]
        lanes = of_revision or of_model or lanes
    return min(lanes, key=lambda lane: lane.cost(ticket))
