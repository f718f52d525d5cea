"""The controller's state as the admin API's messages."""

import dataclasses
import os
from collections.abc import Callable, Iterator

from google.protobuf.timestamp_pb2 import Timestamp

from tidegate.adapters.domain.steps import Probed
from tidegate.adapters.memory.recorder import Step
from tidegate.adapters.nans import ladder
from tidegate.adapters.protocol import notes
from tidegate.adapters.protocol.messages import Hello, Knobs, Sample
from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.admin import traffic_views
from tidegate.controller.boot import adapter_check
from tidegate.controller.budget.fitting import Budget
from tidegate.controller.budget.reports import Report
from tidegate.controller.state.commands import Applied
from tidegate.controller.state.events import Event
from tidegate.controller.state.incidents import Incident
from tidegate.controller.state.post_mortem import NodeLog
from tidegate.controller.state.snapshot import Snapshot, State, Tuning
from tidegate.controller.tuning.knobs import KV_TOKENS, MAX_PAUSE, PARSERS


def status(now: Snapshot) -> pb.Status:
    identity = now.identity
    history = now.history
    samples = now.samples()
    detail = now.detail
    if compiling := sorted(now.telemetry.compiling):
        detail += f"; compiling kernels on rank {', '.join(map(str, compiling))}"
    message = pb.Status(
        name=identity.name,
        state=state(now.state),
        detail=detail,
        generation=history.generation,
        engine=identity.engine,
        model=identity.model,
        endpoint=now.site.endpoint if now.site else "",
        mode=now.mode,
        levers=now.engine.capabilities.levers if now.engine.capabilities else (),
        kv_tokens=min(now.kv_tokens.values(), default=0),
        context_tokens=now.engine.context_tokens,
        notes=filter(
            None, [now.silence, *now.slow_gpus.values(), *now.engine.notes, *_answer_notes(now), *_gateway_notes(now)]
        ),
        gateway=traffic_views.gateway(now.gateway) if now.gateway else None,
        activity=traffic_views.activity(now.activities()),
        kept_cache=_kept_cache(now),
        kept_weights=_kept_weights(now),
        standby=_standby(now),
        drain_timeout_s=identity.drain_s,
        restarts=sum(history.restarts.values()),
        failures=map(_failure, history.incidents),
        controller_pid=os.getpid(),
        boot_phases=[pb.BootPhase(name=name, seconds=round(took_s, 2)) for name, took_s in now.phases.seconds.items()],
        ranks=[_rank(now, hello, samples.get(rank)) for rank, hello in sorted(now.engine.hellos.items())],
    )
    if tuning := now.tuning:
        message.MergeFrom(
            pb.Status(
                knobs=knobs(tuning.knobs),
                held=tuning.knobs.hold,
                chunk_limits=[pb.ChunkLimit(**dataclasses.asdict(limit)) for limit in tuning.knobs.limits],
                notes=tuning.notes,
                pinned=tuning.pinned,
                idle_knobs=tuning.idle_knobs,
                kv_cache=_kv_cache(now, tuning),
            )
        )
    return message


def state(name: State) -> pb.State.ValueType:
    return pb.State.Value(f"STATE_{name.upper()}")


def knobs(values: Knobs) -> pb.Knobs:
    unset_if_zero = {name: getattr(values, name) or None for name in (KV_TOKENS, MAX_PAUSE)}
    return pb.Knobs(**{name: getattr(values, name) for name in PARSERS} | unset_if_zero)


def budget(agreed: Budget, report: Report, path: str = "", node_of: Callable[[int], str] = lambda _: "") -> pb.Budget:
    first = report.offers[0]
    return pb.Budget(
        chunk_tokens=agreed.chunk_tokens,
        min_chunk_tokens=agreed.min_chunk_tokens,
        probe=_probe(first.probed) if first.probed else None,
        native=first.engine.native,
        report_path=path,
        kv_tokens=agreed.kv_tokens,
        context_tokens=agreed.context_tokens,
        limiting_rank=agreed.limited_by,
        reason=agreed.reason,
        pinned=agreed.pinned,
        device="cpu" if report.request.on_cpu else "cuda",
        ranks=[
            pb.RankBudget(
                rank=rank.rank,
                node=node_of(rank.rank),
                source=rank.source,
                total_bytes=rank.total_bytes,
                items=[pb.BudgetItem(name=item.name, bytes=item.bytes, origin=item.origin) for item in rank.items],
                offered_bytes=rank.kv_bytes,
                offered_tokens=rank.kv_tokens,
                prefill_bytes=rank.prefill_bytes,
                transient_cause=rank.transient_cause,
            )
            for rank in agreed.ranks
        ],
    )


def event(logged: Event) -> pb.Event:
    return pb.Event(time=_time(logged.time), kind=logged.kind, message=logged.message)


def node_log(log: NodeLog) -> pb.NodeLog:
    if (page := log.page) is None:
        return pb.NodeLog(node=log.node, ranks=log.ranks, silent=True)
    return pb.NodeLog(
        node=log.node, ranks=log.ranks, lines=page.lines, position=page.position, missed_lines=page.missed_lines
    )


def applied(result: Applied, generation: int) -> pb.ApplyResponse:
    changes = [pb.Change(**dataclasses.asdict(change)) for change in result.changes]
    return pb.ApplyResponse(
        changes=changes, restarts=result.restarts, generation=generation, notes=result.notes, pauses=result.pauses
    )


def _standby(now: Snapshot) -> pb.Standby | None:
    if (standby := now.standby) is None:
        return None
    return pb.Standby(
        ready=standby.is_ready,
        why_none=standby.why_none,
        why_not_full=standby.why_not_full,
        room_bytes=now.room.size_bytes,
    )


def _kv_cache(now: Snapshot, tuning: Tuning) -> pb.KvCache | None:
    if tuning.cache is None:
        return None
    returned_bytes = sum(max(0, sample.cache.returned_bytes) for sample, _ in now.samples().values() if sample.cache)
    cache = tuning.cache
    return pb.KvCache(
        min_tokens=cache.min_tokens,
        max_tokens=cache.max_tokens,
        boot_tokens=cache.boot_tokens,
        pinned=cache.pinned,
        returned_bytes=returned_bytes,
    )


def _kept_cache(now: Snapshot) -> pb.KeptCache | None:
    states = [sample.kept for sample, _ in now.samples().values() if sample.kept]
    if not states:
        return None
    return pb.KeptCache(
        tokens=min(state.tokens for state in states),
        why_not=next((state.why_not for state in states if state.why_not), ""),
        adopted_tokens=min(state.adoption.tokens if state.adoption else 0 for state in states),
    )


def _kept_weights(now: Snapshot) -> pb.KeptWeights | None:
    states = [sample.weights for sample, _ in now.samples().values() if sample.weights]
    if not states:
        return None
    why_not = next((state.why_not for state in states if state.why_not), "")
    size_bytes = 0 if why_not else sum(state.size_bytes for state in states)
    return pb.KeptWeights(bytes=size_bytes, why_not=why_not, adopted=states[0].is_adopted)


def _answer_notes(now: Snapshot) -> Iterator[str]:
    hello = now.engine.hellos.get(0)
    if hello and ladder.ADAPTER not in adapter_check.adapter_names(hello):
        yield "logits are not checked for NaN: the build or the layout does not allow it, or check_answers is off"


def _gateway_notes(now: Snapshot) -> Iterator[str]:
    if now.gateway and not now.gateway.pid:
        yield f"the gateway is down: {now.gateway.problem or 'it does not answer'}"
    hello = now.engine.hellos.get(0)
    if now.gateway and hello and notes.ADAPTER not in adapter_check.adapter_names(hello):
        yield "a stream that is cut cannot be resumed on this build; `tidegate doctor` says why"


def _probe(probed: Probed) -> pb.Probe:
    chunk, prefix = max(
        (step.shape.chunk_tokens, step.shape.prefix_tokens) for step in probed.measured if step.shape.is_alone
    )
    return pb.Probe(
        steps=len(probed.measured),
        seconds=round(probed.seconds, 2),
        chunk_tokens=chunk,
        prefix_tokens=prefix,
        first_step_seconds=round(probed.first_step_seconds, 2),
    )


def _rank(now: Snapshot, hello: Hello, latest: tuple[Sample, float] | None) -> pb.Rank:
    rank = pb.Rank(
        rank=hello.rank,
        node=now.node_of(hello.rank),
        pid=hello.pid,
        engine_version=hello.engine_version,
        adapters=adapter_check.adapter_names(hello),
        adapters_digest=adapter_check.stack_digest(hello),
        kv_tokens=now.kv_tokens.get(hello.rank, 0),
    )
    if latest is not None:
        sample, age_s = latest
        rank.MergeFrom(
            pb.Rank(
                knobs=knobs(sample.knobs),
                knobs_step=sample.knobs_step,
                prefill_steps=sample.counts.prefill_steps,
                releases=sample.counts.releases,
                memory=_memory(sample, age_s),
            )
        )
    return rank


def _memory(sample: Sample, age_s: float) -> pb.Memory:
    return pb.Memory(
        source=sample.reading.source,
        reserved_bytes=sample.reading.reserved_bytes,
        allocated_bytes=sample.reading.allocated_bytes,
        available_bytes=sample.reading.usable_bytes,
        free_bytes=sample.reading.free_bytes,
        headroom_bytes=sample.headroom_bytes,
        workspace_bytes=sample.workspace_bytes,
        age_s=round(age_s, 3),
    )


def _failure(incident: Incident) -> pb.Failure:
    ranks = [
        pb.FailedRank(
            rank=last.rank, node=last.node, memory=_memory(last.sample, last.age_s), steps=map(_step, last.steps)
        )
        for last in incident.ranks
    ]
    return pb.Failure(
        time=_time(incident.time),
        generation=incident.generation,
        cause=incident.cause,
        message=incident.message,
        ranks=ranks,
    )


def _step(step: Step) -> pb.Step:
    return pb.Step(time=_time(step.time), **dict(zip(step._fields[1:], step[1:], strict=True)))


def _time(seconds: float) -> Timestamp:
    time = Timestamp()
    time.FromMilliseconds(int(seconds * 1000))
    return time
