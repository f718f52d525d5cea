"""The end of a full standby's boot: it gets the cache of the generation that has ended, and its budget too."""

import dataclasses
from collections.abc import Callable

from tidegate.adapters.protocol.messages import Knobs, TakeOver
from tidegate.controller.boot import adoption
from tidegate.controller.boot.barrier import BootBarrier, Views
from tidegate.controller.cluster.group import Group
from tidegate.controller.state.board import Board
from tidegate.controller.state.checkpoint import Booted
from tidegate.workers.spec import Succession


def take_over(
    board: Board,
    group: Group,
    barrier: BootBarrier,
    last: Booted,
    first_knobs: Callable[[Booted], Knobs],
    on_start: Callable[[list[Succession]], None],
) -> Booted:
    """Return once every rank can serve. No wait in here is for a fixed time."""
    knobs = first_knobs(last)
    successions = group.take_over(TakeOver(knobs))
    on_start(successions)
    pids = {rank: pid for succession in successions for rank, pid in succession.pids.items()}
    hellos = {rank: dataclasses.replace(hello, pid=pids[rank]) for rank, hello in last.hellos.items()}
    board.post(engine=dataclasses.replace(board.snapshot.engine, hellos=hellos))
    barrier.enter("adoption", "adopting the KV cache")

    def has_applied(views: Views) -> bool:
        versions = [sample.knobs.version for view in views.values() for sample, _ in view.samples.values()]
        return len(versions) == len(hellos) and min(versions) >= knobs.version

    views = barrier.until(has_applied, knobs.version)
    states = [sample.kept for view in views.values() for sample, _ in view.samples.values() if sample.kept]
    adoptions = [state.adoption for state in states if state.adoption]
    board.events.add("prefixes", adoption.describe(states))
    board.events.add(
        "standby",
        f"the old ranks took {max(succession.ending_s for succession in successions):.2f} s to end; "
        f"it mapped the cache in {max(each.mapping_s for each in adoptions):.2f} s meanwhile, "
        f"and then checked its blocks in {max(each.checking_s for each in adoptions):.2f} s",
    )
    return dataclasses.replace(last, hellos=hellos)
