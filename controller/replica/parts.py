"""The parts of a controller that are there before Ray is, and last for all generations."""

from collections.abc import Callable
from dataclasses import dataclass

from tidegate.controller.state.board import Board
from tidegate.controller.state.commands import Commands
from tidegate.controller.state.lessons import Lessons
from tidegate.controller.state.profiles import Profiles
from tidegate.controller.tuning.pins import Pins
from tidegate.controller.tuning.service import TuningService


@dataclass(frozen=True)
class Parts:
    board: Board
    commands: Commands
    pins: Pins
    lessons: Lessons
    profiles: Profiles
    tuning: TuningService
    save_post_mortem: Callable[[str], None] = lambda error: None  # with the error that ends the deployment, if any
