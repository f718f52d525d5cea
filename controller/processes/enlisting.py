"""Make a further replica's parts, and take over what the last controller has left of it."""

import dataclasses
from pathlib import Path

from tidegate.controller.cluster.reservation import Reservation
from tidegate.controller.config.entries import index_of
from tidegate.controller.fleet.member import Member
from tidegate.controller.fleet.roster import label_of
from tidegate.controller.processes.recording import Recorder
from tidegate.controller.replica.handover import Handover
from tidegate.controller.replica.parts import Parts
from tidegate.controller.replica.setups import Setup
from tidegate.controller.state.board import Board
from tidegate.controller.state.commands import Commands
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.lessons import Lessons
from tidegate.controller.state.profiles import Profiles
from tidegate.controller.state.run_folder import RunFolder
from tidegate.controller.tuning.pins import Pins, Values
from tidegate.controller.tuning.service import TuningService


def enlist(first: Parts, run: RunFolder, left_running: set[int], number: int, setup: Setup, pins: Values) -> Member:
    """Its runner places it. `left_running` has the last controller's replicas that are yet to be taken over."""
    parts = _parts(first, number, setup, pins)
    board = parts.board
    board.post(history=dataclasses.replace(board.snapshot.history, device=first.board.snapshot.history.device))
    reservation = Reservation(setup.identity.name, replica=number)
    handover = Handover(setup.launch, reservation, run, board, parts.pins)
    if number in left_running:
        left_running.remove(number)
        if not handover.restore(on_silence=None):  # the other replicas must not wait for it
            reservation.remove()
    return Member(number, parts, reservation, handover, setup)


def _parts(first: Parts, number: int, setup: Setup, pin_values: Values) -> Parts:
    folder = setup.boot.state_folder
    all_events = first.board.events
    label = label_of(setup.identity)
    events = EventLog(lambda event: all_events.add(event.kind, f"{label}: {event.message}"))
    events.scrub = lambda text: all_events.scrub(text)  # an apply replaces that function
    _make(folder, events)
    board = Board(setup.identity, events)
    commands = Commands()
    commands.hurry = first.commands.hurry
    if index_of(number):
        pins = Pins()  # its model's first replica stores them
        pins.restore(pin_values)
    else:
        pins = Pins(folder, events, strict=False)
    profiles = Profiles(folder, events)
    recorder = Recorder(board, commands, folder)
    commands.report = recorder.report
    tuning = TuningService(setup.tuning, board, pins, profiles)
    return Parts(board, commands, pins, Lessons(folder, events), profiles, tuning, recorder.save)


def _make(folder: Path, events: EventLog) -> None:
    try:
        for path in (folder.parent, folder):
            path.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        events.add("warning", f"state_dir: cannot write to {folder}: {error.strerror}; its reports are not saved")
