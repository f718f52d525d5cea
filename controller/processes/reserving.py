"""Under `models`, reserve the devices that the models are to share, and seat them there."""

import contextlib

from tidegate.controller.cluster import placement
from tidegate.controller.cluster.actors import has_room
from tidegate.controller.cluster.launcher import Launcher
from tidegate.controller.cluster.nodes import cluster_nodes
from tidegate.controller.cluster.reservation import Reservation
from tidegate.controller.cluster.seating import HOST_MEMORY, Seating
from tidegate.controller.config import entries
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.controller.errors import Refusal
from tidegate.controller.processes.family import is_embedded
from tidegate.controller.processes.hosts.orders import Orders
from tidegate.controller.replica.handover import Handover
from tidegate.controller.replica.parts import Parts
from tidegate.controller.state.checkpoint import Devices, Seats


def bundles(resolved: ResolvedConfig, device: str) -> placement.Bundles:
    """Take all of a Ray that is the deployment's own. On a cluster, take what the replicas would, if free."""
    if is_embedded():
        return placement.whole_nodes(cluster_nodes(), device)
    if orders := Orders.of_this_process():  # the first bundle has the gateway
        hosts = sorted(cluster_nodes(), key=lambda node: node.address != orders.addresses[0])
        return placement.whole_nodes(hosts, device)
    taken: placement.Bundles = []
    for entry in sorted(resolved.entries, key=lambda entry: -entry.config.layout.world_size):
        for number in entry.numbers:
            with contextlib.suppress(Refusal) if taken else entries.naming(entry.model_name):
                more = Launcher(entry.of_replica(number), entry.model.source).bundles(device)
                if taken and not has_room([*taken, *more]):
                    break
                taken += more
    return taken


def seating(resolved: ResolvedConfig, parts: Parts, reservation: Reservation, handover: Handover) -> Seating:
    """Go on from the last controller's seats, or start the workers and ask them what they have got."""

    def keep(seats: Seats) -> None:
        handover.seats = seats
        handover.save()

    if not handover.seats.reserved:
        placed = reservation.placed.bundles
        reservation.ensure_workers(parts.commands, parts.board.booting, False, lambda _: placed)
        ids: dict[str, tuple[str, ...]] = {}
        is_on_cpu = parts.board.snapshot.history.device == "cpu"
        for devices in reservation.devices():
            ids[devices.address] = HOST_MEMORY if is_on_cpu else (*ids.get(devices.address, ()), *devices.ids)
        keep(Seats(tuple(Devices(*node) for node in ids.items())))
    seating = Seating(handover.seats, keep)
    seat_the_bound(resolved, seating, parts.board.snapshot.history.device)
    return seating


def seat_the_bound(resolved: ResolvedConfig, seating: Seating, device: str) -> None:
    """Seat the replicas that name their GPUs or nodes, so that the others go elsewhere. A boot tells of a refusal."""
    for entry in resolved.entries:
        for number in entry.numbers:
            wishes = Launcher(entry.of_replica(number), entry.model.source).wishes(device)
            if any(wish.ids or wish.address for wish in wishes):
                with contextlib.suppress(Refusal):
                    seating.take(number, wishes)


def require_seats(resolved: ResolvedConfig, seats: Seats, device: str) -> None:
    """Refuse a model that the deployment's devices cannot take. This seats none."""
    trial = Seating(Seats(seats.reserved))
    seat_the_bound(resolved, trial, device)
    for entry in resolved.entries:
        with entries.naming(entry.model_name):
            for number in entry.numbers:
                Launcher(entry.of_replica(number), entry.model.source, trial).seat(device)
