"""Take charge of the workers that are there, or of a new reservation, and keep the fleet on them."""

import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tidegate.controller.cluster.actors import placed_replicas
from tidegate.controller.cluster.launcher import Launcher
from tidegate.controller.cluster.nodes import cluster_nodes
from tidegate.controller.cluster.reservation import Reservation, claim
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.controller.errors import Interrupted, Lost, Refusal, TidegateError
from tidegate.controller.fleet.keeper import Keeper
from tidegate.controller.fleet.member import Member
from tidegate.controller.fleet.roster import Roster
from tidegate.controller.processes import enlisting, reserving, setting_up
from tidegate.controller.processes.applying import Applying
from tidegate.controller.processes.family import Family
from tidegate.controller.processes.hosts.orders import AWAITING_HOSTS, JOIN_TIMEOUT_S, Orders
from tidegate.controller.processes.service import record
from tidegate.controller.replica.handover import Handover
from tidegate.controller.replica.parts import Parts
from tidegate.controller.state.run_folder import RunFolder
from tidegate.controller.state.snapshot import Snapshot

RETRY_S = 1


def keep_serving(
    resolved: ResolvedConfig,
    model: str,
    parts: Parts,
    roster: Roster,
    family: Family,
    facts: Mapping[str, Any],
    unwritable: Refusal | None,
    greet: Callable[[Snapshot], None],
) -> None:
    config = resolved.config
    board = parts.board
    first_config = resolved.of_replica(0)
    run = RunFolder(family.folder)
    is_on_a_cluster = _is_on_a_cluster(facts)

    def on_ready(is_whole: bool) -> None:
        family.tell(served=True)
        if is_whole:
            greet(board.snapshot)

    board.on_state(lambda state: family.tell(stopping=True) if state == "stopping" else None)
    with claim(config.deployment_name):
        taken = _take_charge(first_config, parts, Launcher(first_config, model), run, facts, unwritable)
        if taken is None:
            return
        reservation, handover = taken
        history = board.snapshot.history
        family.tell(name=config.deployment_name, served=history.has_served)
        left_running = {*handover.others, *placed_replicas(config.deployment_name)}
        for number in [number for number in left_running if not resolved.of_replica(number).replica]:
            Reservation(config.deployment_name, replica=number).remove()  # its model is not in this config
            left_running.remove(number)
        try:
            seating = reserving.seating(resolved, parts, reservation, handover) if resolved.entries else None
        except Interrupted:
            reservation.remove()
            return
        enlist = functools.partial(enlisting.enlist, parts, run, set(left_running))
        applying = Applying(resolved, model, parts, family, reservation, roster, seating)
        target = applying.target(resolved, model)
        applying.keeper = keeper = Keeper(
            Member(0, parts, reservation, handover, target.setup_of(0)), target, enlist, roster, seating
        )
        parts.commands.apply = applying.apply
        error = keeper.run(left_running, on_ready)
        if is_on_a_cluster:
            reservation.dismiss_unknown_agents()
        family.tell(nothing_left=True)
    if error:
        raise error
    if is_on_a_cluster and (survivors := keeper.survivors()):  # other agents end with the first one
        places = "; ".join(f"`kill {agent.pid}` on {agent.beacon.host}" for agent in survivors)
        raise TidegateError(f"Ray cannot reach every node, so a part of the deployment runs on. To end it: {places}")


def _is_on_a_cluster(facts: Mapping[str, Any]) -> bool:
    """An agent that keeps a Ray of its own tells the controller its address."""
    return "ray_address" not in facts


def _take_charge(
    resolved: ResolvedConfig,
    parts: Parts,
    launcher: Launcher,
    run: RunFolder,
    facts: Mapping[str, Any],
    unwritable: Refusal | None,
) -> tuple[Reservation, Handover] | None:
    """Take over the workers that run, or reserve new ones. Return None if a stop has come meanwhile.

    A refusal leaves everything as it was.
    """
    board = parts.board
    name = resolved.config.deployment_name
    succeeds = "name" in facts

    def on_silence() -> None:
        board.booting("waiting for the running workers to answer")
        parts.commands.stop.wait(RETRY_S)
        parts.commands.check_stop()

    reservation = Reservation(name, may_have_agents=succeeds or _is_on_a_cluster(facts))
    handover = Handover(setting_up.launch_settings(resolved), reservation, run, board, parts.pins)
    try:
        if handover.restore(on_silence):
            if unwritable:
                board.events.add("warning", f"{unwritable}; pins and reports are not saved")
            return reservation, handover
    except Interrupted:
        if succeeds:  # or they may be another config's, and not ours to end
            reservation.remove()
        return None
    reservation.remove()
    if unwritable:
        raise unwritable
    if (orders := Orders.of_this_process()) and not _await_hosts(orders.addresses, parts):
        return None
    device = launcher.choose_device()
    bundles = reserving.bundles(resolved, device) if resolved.entries else launcher.bundles(device)
    board.post(history=dataclasses.replace(board.snapshot.history, device=device))
    reservation.reserve(bundles)
    return reservation, handover


def _await_hosts(addresses: Sequence[str], parts: Parts) -> bool:
    """Wait for Ray on every host. Return false if a stop has come meanwhile."""
    is_service = record.VARIABLE in os.environ  # after a power cut, a host may come back at any time
    deadline = math.inf if is_service else time.monotonic() + JOIN_TIMEOUT_S
    while missing := ", ".join(sorted(set(addresses) - {node.address for node in cluster_nodes()})):
        if time.monotonic() > deadline:
            raise Lost(f"Ray on {missing} has not joined in {JOIN_TIMEOUT_S} s")
        parts.board.booting(f"{AWAITING_HOSTS} {missing}")
        if parts.commands.stop.wait(RETRY_S / 4):
            return False
    return True
