"""Which of the deployment's devices each model runs on. Ray gives a GPU to one owner, so the deployment is that."""

import collections
import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tidegate.controller.config import entries
from tidegate.controller.errors import Refusal
from tidegate.controller.state.checkpoint import Devices, Seat, Seats

GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
HOST_MEMORY = ("",)

Place = tuple[str, str]  # one memory: a node's address, and a device's id there


@dataclass(frozen=True)
class Wish:
    """What one worker asks for."""

    gpus: int  # 0 on a CPU
    address: str | None = None
    ids: tuple[str, ...] = ()  # if the config names its GPUs

    def is_met_by(self, devices: Devices) -> bool:
        has_gpus = devices.ids == self.ids if self.ids else len(devices.ids) == max(1, self.gpus)
        return has_gpus and self.address in (None, devices.address)


def choose(seats: Seats, number: int, wishes: Sequence[Wish]) -> Seat:
    """Give each worker the devices with the fewest models, on a node of its own where there is one.

    Replicas of one model never share a GPU.
    """
    others = {other: seat for other, seat in seats.taken.items() if other != number}
    load = collections.Counter(place for seat in others.values() for place in places_of(seat))
    siblings = [seat for other, seat in others.items() if entries.base_of(other) == entries.base_of(number)]
    barred = {place for seat in siblings for place in places_of(seat)}
    chosen: list[Devices] = []
    for wish in wishes:
        options = []
        for node in seats.reserved:
            open_ids = [device for device in node.ids if (node.address, device) not in barred]
            ids = sorted(open_ids, key=lambda device: load[node.address, device])[: wish.gpus]
            devices = Devices(node.address, (wish.ids or tuple(sorted(ids))) if wish.gpus else HOST_MEMORY)
            if wish.is_met_by(devices):
                options.append(devices)
        if not options:
            raise Refusal(_no_room(seats, wish, bool(siblings or chosen)))
        used_nodes = {devices.address for devices in chosen}
        options = [devices for devices in options if devices.address not in used_nodes] or options
        chosen.append(min(options, key=lambda devices: sum(load[place] for place in places_of([devices]))))
        load.update(places_of(chosen[-1:]))
        barred.update(places_of(chosen[-1:]))
    return tuple(chosen)


def places_of(seat: Sequence[Devices]) -> list[Place]:
    """On GPUs, these are by rank."""
    return [(devices.address, device) for devices in seat for device in devices.ids]


def _no_room(seats: Seats, wish: Wish, has_taken_some: bool) -> str:
    if wish.address not in (None, *(node.address for node in seats.reserved)):
        return f"placement: {wish.address} is not among the nodes that the deployment has reserved at its start"
    there = ", ".join(f"{len(node.ids)} on {node.address}" for node in seats.reserved)
    beside = ", beside those of the model's other workers" if has_taken_some else ""
    return f"parallel: a worker needs {wish.gpus} GPUs on one node{beside}, and the deployment has {there}"


class Seating:
    """Any thread may call it. A replica keeps its seat for as long as that suits its config."""

    def __init__(self, seats: Seats, keep: Callable[[Seats], None] = lambda seats: None) -> None:
        self.seats = seats  # replaced as a whole
        self._keep = keep
        self._changing = threading.Lock()

    def take(self, number: int, wishes: Sequence[Wish]) -> Seat:
        with self._changing:
            seat = self.seats.taken.get(number, ())
            if len(seat) != len(wishes) or not all(map(Wish.is_met_by, wishes, seat)):
                seat = choose(self.seats, number, wishes)
                self._change({**self.seats.taken, number: seat})
            return seat

    def leave(self, number: int) -> None:
        with self._changing, contextlib.suppress(KeyError):
            taken = dict(self.seats.taken)
            del taken[number]
            self._change(taken)

    def _change(self, taken: Mapping[int, Seat]) -> None:
        self.seats = replace(self.seats, taken=taken)
        self._keep(self.seats)
