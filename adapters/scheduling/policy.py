"""Choose the prompts of the next step, and its size. Pure, and a function of replicated state only.

A prompt is short if all that it has left fits into one pause. Short prompts go first, and fill a step. Any other gets
a step to itself. It is long if it needs more than a full chunk, and then owes decoding its share of the time.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tidegate.adapters.scheduling.step_times import BUSY_ROWS, StepTimes, Work, work_of

OVERHEADS_PER_PAUSE = 10  # the automatic pause, in what one more step costs: so a prefill loses about a tenth
AUTO_PAUSE_BOUNDS_S = (0.05, 2.0)  # nobody feels a shorter one, and a longer one looks like a hang
AUTO_BATCH_PAUSE_S = 0.25  # the least for a run of short prompts, where each interruption costs throughput
SATURATED_PROMPTS = 16  # with more of them waiting, throughput counts most, and the automatic pause is doubled
ALONE_AFTER_S = 10  # a prompt that has had company counts as alone after so long: an agent is back sooner from its tool
MOST_PASSES = 3  # after so many steps for others, the prompt that has waited longest gets one
STARTED_ADVANTAGE = 2  # a long prompt passes one that holds memory already only if it is so many times shorter


class Prompt(NamedTuple):
    request: Hashable
    done_tokens: int  # computed or cached
    left_tokens: int
    is_started: bool = False
    priority: int = 0  # the engine's own; the lowest goes first


@dataclass(frozen=True)
class Rules:
    sizes: tuple[int, ...]  # of chunks, from the largest down
    max_pause_s: float = 0  # 0 is auto
    share: float = 1
    cuts: bool = True  # whether chunks are sized by time
    orders: bool = True  # or else prompts keep the order in which they are given
    page_tokens: int = 1  # the engine charges each prompt of a step in multiples of this
    is_batch: bool = False  # the prompts that are not long would fill more than a chunk
    is_saturated: bool = False


@dataclass(frozen=True)
class State:
    times: StepTimes = field(default_factory=StepTimes)
    owed_s: float = 0  # by long prompts to all others; negative if a step has paid more than was owed
    debtors: frozenset[Hashable] = frozenset()  # the prompts that have run as long ones, which they stay
    paused_s: float = 0  # of prefill, since the requests that decode have had a step
    passes: int = 0  # the prefill steps since the oldest prompt had one
    refusals: int = 0  # the turns in a row of which the engine has run no prompt
    expects_others_s: float = 0  # for so much more prefill, a lone prompt keeps to the pause


@dataclass(frozen=True)
class Turn:
    reason: str
    prompts: tuple[Prompt, ...] = ()  # with none, the step only decodes
    tokens: int = 0
    debt_rate: float = 0  # the seconds that each second of this step leaves owing
    oldest: Hashable = None


def next_turn(rules: Rules, state: State, prompts: Sequence[Prompt], others_decode: bool) -> Turn:
    """`prompts` are in the order of their arrival, and without those that are held."""
    if not prompts:
        return Turn("no prompt waits")
    if is_alone(prompts, others_decode) and state.expects_others_s <= 0:
        return Turn("a prompt is alone", tuple(prompts), rules.sizes[0], oldest=prompts[0].request)
    rules, shares = _in_force(rules, prompts), others_decode and rules.share < 1
    turn = _next_prefill(rules, state, prompts, shares)
    if shares and state.paused_s and turn.prompts:
        step_s = state.times.seconds(_work(turn.prompts, turn.tokens))
        pause_s = _pause_s(rules, state.times, turn.prompts[0].done_tokens)
        if state.paused_s + step_s > (rules.max_pause_s or max(pause_s, AUTO_BATCH_PAUSE_S)):
            return Turn("no stream waits for longer than a pause")
    return turn


def _next_prefill(rules: Rules, state: State, prompts: Sequence[Prompt], shares: bool) -> Turn:
    in_debt = shares and state.owed_s > 0
    cut = {prompt.request for prompt in prompts if not _fits(rules, state.times, [prompt])}
    long = (cut & state.debtors) | {prompt.request for prompt in prompts if prompt.left_tokens > rules.sizes[0]}
    oldest = min(prompts, key=lambda prompt: prompt.priority)
    order = _in_order(rules, state, prompts, oldest, cut, resting=long if in_debt else set())
    if order[0].request not in cut:
        short = list(itertools.takewhile(lambda prompt: prompt.request not in cut, order))
        batch, tokens = _batch(rules, state.times, short)
        return Turn("short prompts go first", batch, tokens if rules.cuts else rules.sizes[0], 0, oldest.request)
    if in_debt and order[0].request in long:
        return Turn("decoding has its share")
    tokens = _chunk_tokens(rules, state.times, order[0].done_tokens)
    if order[0].request not in long:
        return Turn("a prompt of one chunk is cut into pauses", (order[0],), tokens, 0, oldest.request)
    # Each further long prompt adds its weight, or a saturated engine would spend its time on small decode batches.
    debt_rate = (1 - rules.share) / rules.share / len(long) if shares else 0
    return Turn("a long prompt has its share", (order[0],), tokens, debt_rate, oldest.request)


def is_alone(prompts: Sequence[Prompt], others_decode: bool) -> bool:
    return len(prompts) == 1 and not others_decode


def before_turn(state: State, prompts: Sequence[Prompt], others_decode: bool) -> State:
    """Note the company that a started prompt has. A debt lapses when nobody decodes."""
    if state.debtors:
        state = replace(state, debtors=state.debtors & {prompt.request for prompt in prompts})
    if not any(prompt.is_started for prompt in prompts):
        state = replace(state, refusals=0)  # there is no other prompt to try
    elif not is_alone(prompts, others_decode):
        state = replace(state, expects_others_s=ALONE_AFTER_S)
    return state if others_decode else replace(state, owed_s=0, paused_s=0)


def after_launch(state: State, turn: Turn, ran: Sequence[Hashable], work: Work) -> State:
    """Account for the step that the engine has made of a turn. `ran` has its prompts.

    Its time is not known before the next step is planned, so it is charged as expected until `after_step`.
    """
    if not ran:
        refusals = state.refusals + bool(turn.prompts)
        return replace(state, refusals=refusals, paused_s=0)
    expected_s = state.times.seconds(work)
    owed_s = state.owed_s + turn.debt_rate * expected_s
    paused_s = 0 if work.decodes else state.paused_s + expected_s
    passes = 0 if turn.oldest in ran else state.passes + 1
    debtors = state.debtors.union(ran) if turn.debt_rate else state.debtors
    return replace(state, owed_s=owed_s, debtors=debtors, paused_s=paused_s, passes=passes, refusals=0)


def after_step(state: State, work: Work, debt_rate: float, expected_s: float, seconds: float) -> State:
    """Account for the time that a step has taken. One that leaves no debt pays some off, or adds to it if negative."""
    if debt_rate:
        # A step that compiles a kernel must not cost its prompt as much again.
        owed_s = state.owed_s + debt_rate * (min(seconds, 2 * expected_s) - expected_s)
    elif state.owed_s > 0:
        owed_s = max(state.owed_s - seconds, -state.owed_s)
    else:
        owed_s = state.owed_s
    expects_others_s = max(0, state.expects_others_s - abs(seconds))
    return replace(state, times=state.times.after(work, seconds), owed_s=owed_s, expects_others_s=expects_others_s)


def _in_force(rules: Rules, prompts: Sequence[Prompt]) -> Rules:
    """Only the automatic pause gives way to speed."""
    if rules.max_pause_s:
        return rules
    sizes = tuple(size for size in rules.sizes if size >= BUSY_ROWS) or rules.sizes[:1]
    batch_tokens = sum(prompt.left_tokens for prompt in prompts if prompt.left_tokens <= sizes[0])
    return replace(rules, sizes=sizes, is_batch=batch_tokens > sizes[0], is_saturated=len(prompts) > SATURATED_PROMPTS)


def _pause_s(rules: Rules, times: StepTimes, prefix_tokens: int) -> float:
    if rules.max_pause_s:
        return rules.max_pause_s
    least_s, most_s = AUTO_PAUSE_BOUNDS_S
    # Where even the smallest chunk is that slow, a larger one may take hardly longer, and must get its try.
    most_s = max(most_s, 2 * times.seconds(work_of([(prefix_tokens, rules.sizes[-1])])))
    auto_s = max(least_s, OVERHEADS_PER_PAUSE * times.overhead_s(prefix_tokens))
    if rules.is_batch or rules.is_saturated:
        auto_s = max(auto_s, AUTO_BATCH_PAUSE_S)
    return min(most_s, 2 * auto_s if rules.is_saturated else auto_s)


def _in_order(
    rules: Rules, state: State, prompts: Sequence[Prompt], oldest: Prompt, cut: set[Hashable], resting: set[Hashable]
) -> Sequence[Prompt]:
    """While the engine refuses the first choice, as for lack of memory, the started prompts each get a try."""
    started = [prompt for prompt in prompts if prompt.is_started]
    if attempt := state.refusals % (len(started) + 1):
        return [started[attempt - 1]]
    if not rules.orders:
        return prompts
    overdue = oldest if state.passes >= MOST_PASSES else None

    def rank(prompt: Prompt) -> tuple[int, bool, bool, bool, float]:
        left_s = state.times.seconds(work_of([(prompt.done_tokens, prompt.left_tokens)]))
        weighted_s = left_s / STARTED_ADVANTAGE if prompt.is_started else left_s
        return prompt.priority, prompt.request in resting, prompt is not overdue, prompt.request in cut, weighted_s

    return sorted(prompts, key=rank)


def _batch(rules: Rules, times: StepTimes, order: Sequence[Prompt]) -> tuple[tuple[Prompt, ...], int]:
    """Return a step's prompts and its size. A part of the next prompt fills it, as it does in the stock engines."""
    count = 1
    while count < len(order) and _fits(rules, times, order[: count + 1]):
        count += 1
    whole_tokens = _charged_tokens(rules, order[:count])
    if count < len(order) and not order[count].is_started:  # an engine would give a started one its tokens first
        filled = tuple(order[: count + 1])
        pause_s = _pause_s(rules, times, max(prompt.done_tokens for prompt in filled))
        for size in rules.sizes:
            if size >= whole_tokens + rules.sizes[-1] and times.seconds(_work(filled, size)) <= pause_s:
                return filled, size
    return tuple(order[:count]), min(size for size in rules.sizes if size >= whole_tokens)


def _work(prompts: Sequence[Prompt], tokens: int) -> Work:
    """Return the work of a step of that size, whose prompts take their tokens in turn."""
    chunks = []
    for prompt in prompts:
        chunks.append((prompt.done_tokens, min(tokens, prompt.left_tokens)))
        tokens = max(0, tokens - prompt.left_tokens)
    return work_of(chunks)


def _fits(rules: Rules, times: StepTimes, prompts: Sequence[Prompt]) -> bool:
    """Tell whether these prompts can end in one step. The smallest chunk always may run, however long it takes."""
    tokens = _charged_tokens(rules, prompts)
    if tokens > rules.sizes[0]:
        return False
    if len(prompts) == 1 and tokens <= rules.sizes[-1]:
        return True
    work = work_of((prompt.done_tokens, prompt.left_tokens) for prompt in prompts)
    return times.seconds(work) <= _pause_s(rules, times, max(prompt.done_tokens for prompt in prompts))


def _chunk_tokens(rules: Rules, times: StepTimes, prefix_tokens: int) -> int:
    if not rules.cuts:
        return rules.sizes[0]
    if not times.is_measured:
        return rules.sizes[-1]
    most_s = _pause_s(rules, times, prefix_tokens)
    fitting = (size for size in rules.sizes if times.seconds(work_of([(prefix_tokens, size)])) <= most_s)
    return next(fitting, rules.sizes[-1])


def _charged_tokens(rules: Rules, prompts: Sequence[Prompt]) -> int:
    return sum(prompt.left_tokens + -prompt.left_tokens % rules.page_tokens for prompt in prompts)
