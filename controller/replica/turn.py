"""A replica's hold on a memory that models share. Its boot asks for a turn once the imports are done.

So a model that starts on demand stands by at that point, and one that cannot get so far disturbs no other. One that
sleeps asks for its next turn in the same way.
"""

import threading
from collections.abc import Callable

from tidegate.controller.boot.settings import Pause
from tidegate.controller.errors import Interrupted, Refusal, TidegateError
from tidegate.controller.state.board import Board

STANDS_BY = "it has done its imports, and boots for its next request"
SLEEPS = "it sleeps, and wakes for its next request"


class Turn:
    """The fleet's thread and the supervisor's meet here."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._changing = threading.Lock()
        # The fleet sets these.
        self.is_wanted = not board.snapshot.identity.is_on_demand or board.snapshot.history.serving
        self.may_stand_by = False
        self.has_neighbours = False
        self.is_crowded = False  # this boot could have been given more memory
        # The supervisor's thread sets these, but for `grant` and `leave`.
        self.holds_memory = board.snapshot.history.serving
        self.is_asking = False
        self.is_booting = False
        self.is_asleep = False  # it still has a little of the memory
        self.leaving_reason = ""
        self.may_sleep = False  # from its leaving to the end of that sleep
        self.was_short = False  # a crowded boot has not fitted

    @property
    def may_launch(self) -> bool:
        return self.is_wanted or self.may_stand_by

    def grant(self, is_crowded: bool) -> bool:
        """Return false if it no longer asks."""
        with self._changing:
            if self.is_asking:
                self.is_booting = self.holds_memory = True
                self.is_asking = self.is_asleep = self.may_sleep = False
                self.is_crowded = is_crowded
            return self.is_booting

    def leave(self, reason: str, may_sleep: bool = False) -> None:
        """Have the supervisor end the engine and give up all its memory, or else most of it by a sleep."""
        self.may_sleep = may_sleep
        self.leaving_reason = reason

    def wait(self, pause: Pause, staleness: Callable[[], str]) -> None:
        """Return with the turn. `staleness` says why a launch that has stood by must begin anew, if it must."""
        has_stood_by = False

        def is_granted() -> bool:
            nonlocal has_stood_by
            if self.is_booting:
                return True
            if self.is_asleep and self.leaving_reason:
                raise Interrupted
            if self.is_wanted and has_stood_by:
                has_stood_by = False
                self._board.booting("it is asked for", "waking")
                if reason := staleness():
                    self.leave(reason)
                    raise Interrupted
            elif not self.is_wanted and not has_stood_by:
                has_stood_by = True
                self._board.begin_phase("")
                self._board.enter("idle", SLEEPS if self.is_asleep else STANDS_BY)
            with self._changing:
                if not (self.may_launch or self.is_booting):
                    self.leave("other models are likelier to be asked for")
                    raise Interrupted
                was_asking, self.is_asking = self.is_asking, not (has_stood_by or self.is_booting)
            if was_asking and self.is_asking and self.has_neighbours:
                self._board.booting("waiting for other models to make room", "turn")
            return False

        try:
            pause(is_granted)
        finally:
            with self._changing:
                self.is_asking = False

    def tries_again_after(self, error: TidegateError) -> bool:
        """Tell whether that boot has lacked memory which others could have given up. It then asks for more."""
        is_short = isinstance(error, Refusal) or getattr(error, "out_of_memory", False)
        if is_short and self.is_booting and self.is_crowded:
            self.was_short = True
            self.leave(f"it needs more of the others' memory ({str(error).splitlines()[0]})")
            return True
        return False

    def note_asleep(self) -> None:
        self.is_asleep = True
        self.holds_memory = self.is_booting = False
        if self.may_sleep:  # last, so that the fleet never takes it for one that stays
            self.leaving_reason = ""

    def note_empty(self) -> None:
        self.holds_memory = self.is_booting = self.is_asleep = self.may_sleep = False
        self.leaving_reason = ""
