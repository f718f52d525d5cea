"""Tell a stuck engine from an idle one. Pure.

A rank's pulse rises with each step. When it stands still, the controller sends the knobs again, which travel through
the engine's own loop: a rank that gets them with no work waiting, or under a hold, counts that as a pulse too.
While any rank compiles kernels, the others wait for it, so the deadline starts when it is done.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from tidegate.adapters.protocol.messages import Sample

MAX_GRACE_S = 5


@dataclass(frozen=True)
class Watch:
    since: float
    pulses: Mapping[int, int] = field(default_factory=dict)  # as they were then
    first_asked_at: float | None = None
    ask_now: bool = False
    compiling_since: float | None = None
    quiet_since: float | None = None  # when some process was first seen to be nearly overdue


@dataclass(frozen=True)
class Stall:
    rank: int | None  # None for another process, which the reason names
    reason: str
    unanswered: bool = False  # the controller's questions have brought no pulse


def judge(
    watch: Watch,
    now: float,
    samples: Mapping[int, tuple[Sample, float]],
    timeout_s: float,
    compiling: Collection[int] = (),
    compile_timeout_s: float = 0,
    stuck_s: Mapping[str, float] | None = None,
) -> Watch | Stall:
    """Return the stall, if the engine is stuck, or else the state for the next look.

    The deadline counts from the first question, so a controller that was itself suspended blames nobody.
    """
    overdue = [  # a rank that compiles may have the GIL
        *((age_s, rank, "it has sent no reading") for rank, (_, age_s) in samples.items() if rank not in compiling),
        *((seconds, None, f"{process} has been stuck") for process, seconds in (stuck_s or {}).items()),
    ]
    seconds, rank, symptom = max(overdue, key=lambda entry: entry[0], default=(0, None, ""))
    # It has to last, since a worker that was itself frozen at first shows all that it has as old.
    grace_s = min(MAX_GRACE_S, timeout_s / 8)
    is_nearly_overdue = seconds > timeout_s / 2 - grace_s
    quiet_since = None
    if is_nearly_overdue:
        quiet_since = now if watch.quiet_since is None else watch.quiet_since
    if quiet_since is not None and now - quiet_since >= grace_s:
        return Stall(rank, f"{symptom} for {seconds:.0f} s")
    verdict = _by_pulse(watch, now, samples, timeout_s, compiling, compile_timeout_s)
    return replace(verdict, quiet_since=quiet_since) if isinstance(verdict, Watch) else verdict


def _by_pulse(
    watch: Watch,
    now: float,
    samples: Mapping[int, tuple[Sample, float]],
    timeout_s: float,
    compiling: Collection[int],
    compile_timeout_s: float,
) -> Watch | Stall:
    pulses = {rank: sample.pulse for rank, (sample, _) in samples.items()}
    still = [rank for rank, pulse in pulses.items() if pulse == watch.pulses.get(rank)]
    if not still:
        return Watch(now, pulses)
    if compiling:
        since = now if watch.compiling_since is None else watch.compiling_since
        if now - since > compile_timeout_s:
            return Stall(min(compiling), f"it has been compiling for {compile_timeout_s:g} s (boot_timeout_s)")
        return Watch(now, watch.pulses, compiling_since=since)
    if watch.first_asked_at is not None and now - watch.first_asked_at > timeout_s * 3 / 4:
        rank = min(still, key=pulses.__getitem__)  # those that wait for it in a collective may be one step ahead
        return Stall(rank, f"it has made no progress for {timeout_s:g} s (stall_timeout_s), while it is not idle", True)
    if now - watch.since > timeout_s / 4:
        asked_at = now if watch.first_asked_at is None else watch.first_asked_at
        return replace(watch, since=now, first_asked_at=asked_at, ask_now=True)
    return replace(watch, ask_now=False)
