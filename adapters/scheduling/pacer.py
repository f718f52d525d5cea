"""Keep the policy's state for one scheduler, which calls `plan`, `launched` and `finished` for each step."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from tidegate.adapters.protocol.levers import Lever, Levers
from tidegate.adapters.protocol.messages import Knobs
from tidegate.adapters.scheduling import policy
from tidegate.adapters.scheduling.backlog import Backlog
from tidegate.adapters.scheduling.policy import Prompt, Rules, State, Turn
from tidegate.adapters.scheduling.step_times import Work, work_of
from tidegate.adapters.scheduling.stopwatch import Stopwatch, pop_through

NO_TURN = Turn("no prompt waits")
_TAKEN = Turn("the last turn is over")


class _Step(NamedTuple):
    work: Work
    debt_rate: float
    expected_s: float


_DECODE_STEP = _Step(Work(), 0, 0)


class Pacer:
    """Where each rank has a scheduler, `agree` is a collective that returns the first rank's figure to all. No reading
    of the clock reaches the state in any other way, so all ranks call it for the same steps and plan alike."""

    def __init__(
        self,
        levers: Levers,
        look_up: Callable[[Any], Prompt],
        page_tokens: int = 1,
        agree: Callable[[float], float] = float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.state = State()
        self.orders = Lever.ORDERING in levers
        self.clock = clock
        self._levers, self._page_tokens, self._agree = levers, page_tokens, agree
        self._backlog, self._stopwatch = Backlog(look_up), Stopwatch(clock)
        self._turn = self._last_turn = NO_TURN
        self._last_inputs: object = None
        self._last_debt_rate = 0.0
        self._in_flight: dict[int, _Step] = {}

    def plan(self, knobs: Knobs, started: Iterable[Prompt], waiting: Iterable[Hashable], others_decode: bool) -> Turn:
        prompts = self._backlog.prompts(started, waiting, by_arrival=self.orders)
        self.state = policy.before_turn(self.state, prompts, others_decode)
        inputs = (self._rules(knobs), self.state, prompts, others_decode)
        if inputs != self._last_inputs:  # a full engine asks the same before each of its decode steps
            self._last_inputs, self._last_turn = inputs, policy.next_turn(*inputs)
        self._turn = self._last_turn
        return self._turn

    def rest(self) -> None:
        """Call this in place of `plan` while there is no prompt."""
        if self._turn is not NO_TURN:
            self._turn = self._last_turn = NO_TURN
            self._last_inputs = None
            self._backlog.clear()
            self.state = State(self.state.times, paused_s=self.state.paused_s)

    def refused(self) -> None:
        """Call this if the engine has run none of the turn's prompts."""
        self.state, self._turn = policy.after_launch(self.state, self._turn, (), Work()), _TAKEN

    def launched(self, step: object, at: float, chunks: Mapping[Hashable, tuple[int, int]], decodes: int = 0) -> None:
        """`chunks` has the prefix and the new tokens of each prompt in the step. `finished` gets the same `step`."""
        self._stopwatch.launched(id(step), at, bool(chunks))
        if not chunks:
            self._in_flight[id(step)] = _DECODE_STEP
            if self._turn.prompts or self.state.paused_s:
                self.refused()
            return
        work = work_of(chunks.values(), decodes)
        self._in_flight[id(step)] = _Step(work, self._turn.debt_rate, self.state.times.seconds(work))
        self.state, self._turn = policy.after_launch(self.state, self._turn, list(chunks), work), _TAKEN
        self._backlog.after_prefill(chunks)

    def look_up_again(self, requests: Iterable[Hashable]) -> None:
        self._backlog.after_prefill(requests)

    def finished(self, step: object) -> None:
        if id(step) not in self._in_flight:
            return
        launched, seconds = pop_through(self._in_flight, id(step)), self._stopwatch.stop(id(step))
        seconds -= (1 + self._last_debt_rate) * self._stopwatch.spilled_s  # that part pays nothing, and owes
        self._last_debt_rate = launched.debt_rate
        if launched is not _DECODE_STEP or self.state.owed_s > 0:
            self.state = policy.after_step(self.state, *launched, self._agree(seconds))

    def _rules(self, knobs: Knobs) -> Rules:
        sizes = (knobs.chunk_tokens, *(size for size in knobs.chunk_sizes if size < knobs.chunk_tokens))
        share = knobs.prefill_share if Lever.SHARING in self._levers else 1
        return Rules(sizes, knobs.max_pause_s, share, Lever.PAUSES in self._levers, self.orders, self._page_tokens)
