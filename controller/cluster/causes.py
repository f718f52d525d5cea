"""Find the cause of an engine's end among what its workers saw. Pure."""

import re
from collections.abc import Mapping, Sequence

from tidegate.adapters.memory.exhaustion import EMPTY_BYTES, obtainable_bytes, says_out_of_memory
from tidegate.adapters.protocol.messages import Failure
from tidegate.controller.config.units import show_bytes
from tidegate.workers.spec import WorkerView

SHOWN_LINES = 30
MAX_ERROR_CHARS = 500
FRESH_S = 10
_UNQUOTED = r"^[^'\"]*?"  # an engine that logs requests shows users' prompts in quotes
_USAGE_ERROR = re.compile(_UNQUOTED + r": error: (.*)")  # argparse's, which comes after all of its usage text
_EXCEPTION = re.compile(_UNQUOTED + r"(?:^|[\])] )((?:\w+\.)*\w*(?:Error|Exception): .*)")
# After the engines' tags and time stamps: a Python exception, or what C++, CUDA and NCCL print as they abort.
_ERROR_LINE = re.compile(
    r"(?:\s|\([\w =]+\)|\[[^\]'\"]*\]:?|(?:ERROR|CRITICAL) [\d: -]+|\S+ \[\d+\] \S+:\d+ )*"
    r"((?:(?:\w+\.)*\w*(?:Error|Exception)\b|what\(\):|terminate called|CUDA error|NCCL WARN|cuda\w* ).*)"
)


def first_failure(views: Mapping[int, WorkerView]) -> tuple[int, Failure]:
    """Return the failure that the others follow from, with its worker.

    Running out of memory comes first, since the nodes' clocks may be further apart than cause and effect.
    """
    troubles = [(index, trouble) for index, view in views.items() for trouble in view.troubles]
    of_memory = [(index, trouble) for index, trouble in troubles if ran_out(views[index], trouble.failure)]
    index, first = min(of_memory or troubles, key=lambda pair: pair[1].time)
    return index, first.failure


def ran_out(view: WorkerView, failure: Failure) -> bool:
    return failure.out_of_memory or bool(lack_of_memory(view, failure))


def lack_of_memory(view: WorkerView, failure: Failure) -> str:
    """Return what shows that a process ended for lack of memory, though it did not say so, or else an empty text."""
    if failure.out_of_memory:
        return ""
    if view.oom_killed and not failure.detail:
        return "as the kernel killed a process there for lack of memory"
    if view.starved_bytes is not None and not failure.detail:
        return f"while its host had {show_bytes(view.starved_bytes)} available"
    for rank, (sample, age_s) in view.samples.items():
        least_bytes = max(EMPTY_BYTES, sample.knobs.floor_bytes // 8)
        if failure.rank in (None, rank) and age_s < FRESH_S and obtainable_bytes(sample.reading) < least_bytes:
            return f"just after rank {rank} had only {show_bytes(sample.reading.usable_bytes)} available"
    return ""


def last_error(output: Sequence[str]) -> tuple[str, Sequence[str]]:
    """Return the error with which an engine's output ends, if any, and the lines that are worth showing with it."""
    tail = output[-SHOWN_LINES:]
    for index in reversed(range(len(tail))):
        if match := _EXCEPTION.search(tail[index]):
            return match[1][:MAX_ERROR_CHARS], tail
        if match := _USAGE_ERROR.search(tail[index]):
            return match[1][:MAX_ERROR_CHARS], tail[index:]
    return "", tail


def output_says_out_of_memory(output: Sequence[str]) -> bool:
    """Only a line that begins with an error counts, since an engine that logs requests also shows users' prompts."""
    errors = filter(None, map(_ERROR_LINE.match, output))
    return any(says_out_of_memory(error[1]) for error in errors)
