"""The Prometheus metrics."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tidegate.controller.config.entries import index_of
from tidegate.controller.errors import TidegateError
from tidegate.controller.fleet.roster import Roster, by_model, state_of, state_of_model
from tidegate.controller.state.board import Board
from tidegate.controller.state.snapshot import Snapshot, State
from tidegate.controller.tuning.knobs import PARSERS
from tidegate.controller.tuning.readings import AGE, AVAILABLE, HEADROOM, KV_TOKENS, RETURNED
from tidegate.workers.gateway.directions import FIRST_TOKEN_BUCKETS_S, GAP_BUCKETS_S, GatewayView
from tidegate.workers.spec import Address

_LABELS = ("deployment", "node", "rank")

# Each with the attribute of a sample that it shows.
_SAMPLED = {
    "tidegate_memory_reserved_bytes": ("reading.reserved_bytes", "Memory that the rank has taken, with its cache"),
    "tidegate_memory_allocated_bytes": ("reading.allocated_bytes", "Memory that the rank has in use"),
    AVAILABLE: ("reading.usable_bytes", "Memory that the rank could still take"),
    "tidegate_memory_free_bytes": ("reading.free_bytes", "On an integrated GPU: available memory less the page cache"),
    HEADROOM: ("headroom_bytes", "What a step could take above the floor, with the cache given back"),
    "tidegate_memory_reserved_peak_bytes": ("peak_reserved_bytes", "The most reserved in the last 30 s"),
    "tidegate_memory_allocated_peak_bytes": ("peak_allocated_bytes", "The most allocated in the last 30 s"),
    "tidegate_memory_floor_bytes": ("knobs.floor_bytes", "Memory that is to stay available"),
    "tidegate_workspace_bytes": ("workspace_bytes", "The block that prefill steps take their tensors from"),
    "tidegate_decode_graph_bytes": ("decode_graph_bytes", "Memory that the rank's DecodeGraphCaches take"),
    "tidegate_chunk_tokens": ("knobs.chunk_tokens", "The largest chunk"),
    "tidegate_empty_cache_tokens": (
        "knobs.empty_cache_tokens",
        "The length from which each chunk is followed by a release",
    ),
    "tidegate_empty_cache_slack_bytes": ("knobs.empty_cache_slack_bytes", "The cache at which the rank releases"),
    "tidegate_logits_budget_bytes": ("knobs.logits_budget_bytes", "The most that a tile of an indexer's logits takes"),
    "tidegate_prefill_held": ("knobs.hold", "1 while prefills that do not fit wait for memory"),
    "tidegate_prefill_steps_total": ("counts.prefill_steps", "Prefill steps run"),
    "tidegate_prefill_tokens_total": ("counts.prefill_tokens", "Tokens in those steps"),
    "tidegate_empty_cache_total": ("counts.releases", "Releases for a threshold or the floor"),
    "tidegate_idle_releases_total": ("counts.idle_releases", "Releases of an idle rank"),
    "tidegate_withheld_releases_total": ("counts.withheld_releases", "Releases that observe mode would have made"),
    "tidegate_workspace_carves_total": ("counts.carves", "Times that the workspace was made"),
    "tidegate_transient_overruns_total": ("counts.overruns", "Prefill steps that took more than the profile says"),
    "tidegate_governor_faults_total": ("counts.faults", "Errors in Tidegate's own code in the rank"),
    "tidegate_nan_recomputes_total": ("nans.recomputes", "Times that requests were computed anew for NaN logits"),
    "tidegate_nan_flushes_total": ("nans.flushes", "Times that the cache was flushed for NaN logits"),
    "tidegate_nan_failed_requests_total": ("nans.failed_requests", "Requests that got an error for NaN logits"),
}

# Each with the attribute of the gateway's view that it shows, and its label.
_OF_GATEWAY = {
    "tidegate_gateway_running_requests": ("running", "Requests that the engine is working on", ""),
    "tidegate_gateway_held_requests": ("held", "Requests that wait for the engine", ""),
    "tidegate_gateway_kept_bytes": ("kept_bytes", "The size of the requests that are kept to be sent again", ""),
    "tidegate_gateway_requests_total": ("requests_total", "Requests, but for health checks and scrapes", ""),
    "tidegate_gateway_holds_total": ("held_total", "Requests that have had to wait for the engine", ""),
    "tidegate_gateway_resumed_total": ("resumed_total", "Cut requests that a later generation has taken up", "how"),
    "tidegate_gateway_failed_total": ("failed_total", "Requests that the gateway has ended with an error", "reason"),
    "tidegate_gateway_engine_errors_total": ("engine_errors_total", "Errors that the engine has answered with", "kind"),
}

# Each with the attribute of the gateway's view of a replica that it shows.
_OF_REPLICA = {
    "tidegate_replica_running_requests": ("running", "Requests that the gateway has on the replica"),
    "tidegate_replica_requests_total": ("requests_total", "Requests that it has sent to the replica's generation"),
}

# Each with the attribute of the gateway's view of a model that it shows.
_OF_MODEL = {
    "tidegate_model_held_requests": ("held", "Requests that wait for the model"),
    "tidegate_model_requests_total": ("requests_total", "Requests that have named the model"),
}

# Each with the attribute of a scheduler's activity that it shows.
_OF_SCHEDULER = {
    "tidegate_queued_requests": ("queued_requests", "Requests that wait in the engine's queue"),
    "tidegate_queued_tokens": ("queued_tokens", "The tokens of their prompts"),
    "tidegate_longest_queued_seconds": ("longest_queued_s", "The age of the oldest of them"),
    "tidegate_prefilling_requests": ("prefilling_requests", "Requests that are being prefilled"),
    "tidegate_prefill_left_tokens": ("prefill_left_tokens", "What those have yet to compute"),
    "tidegate_decoding_requests": ("decoding_requests", "Requests that decode"),
    "tidegate_kv_usage_ratio": ("cache_usage", "The share of the KV cache that running requests hold"),
    "tidegate_prompt_tokens_total": ("totals.prompt_tokens", "Tokens of the prompts that have left the queue"),
    "tidegate_cached_tokens_total": ("totals.cached_tokens", "The part of those that the prefix cache had"),
    "tidegate_output_tokens_total": ("totals.output_tokens", "Tokens generated"),
    "tidegate_repeating_answers_total": ("symptoms.repeating_answers", "Answers with a long run of one token"),
    "tidegate_empty_answers_total": ("symptoms.empty_answers", "Answers that stopped before any text"),
    "tidegate_shared_prompts_total": ("symptoms.shared_prompts", "Prompts that began as one did shortly before"),
    "tidegate_shared_prompts_hit_total": ("symptoms.shared_prompts_hit", "Those of them that hit the prefix cache"),
}

# Each with the attribute of a key's view that it shows.
_OF_KEY = {
    "tidegate_key_open_requests": ("open_requests", "The key's requests that run or are held"),
    "tidegate_key_requests_total": ("total.requests", "The key's requests"),
    "tidegate_key_prompt_tokens_total": ("total.prompt_tokens", "The tokens of their prompts"),
    "tidegate_key_cached_tokens_total": ("total.cached_tokens", "The part of those that the prefix cache had"),
    "tidegate_key_output_tokens_total": ("total.output_tokens", "The tokens of their output"),
}


class _DeploymentCollector(Collector):
    def __init__(self, board: Board, roster: Roster) -> None:
        self._board = board
        self._roster = roster

    def collect(self) -> Iterator[Metric]:
        """A replica's series have the label `replica` unless it is the only one, and `model` under `models`."""
        snapshots = self._roster.snapshots(self._board.snapshot)
        families: dict[str, Metric] = {}
        for number, now in snapshots.items():
            labels = {"model": now.identity.model_name} if now.identity.model_name else {}
            if index_of(number) or now.identity.replicas > 1:
                labels["replica"] = str(index_of(number))
            for family in () if now.identity.models else (*self._of_ranks(now), *self._of_engine(now)):
                for sample in family.samples if labels else ():
                    sample.labels.update(labels)
                if families.setdefault(family.name, family) is not family:
                    families[family.name].samples += family.samples
        yield from families.values()
        yield from self._of_deployment(snapshots)
        yield from _of_replicas(snapshots)
        yield from _of_models(snapshots)

    def _of_ranks(self, now: Snapshot) -> Iterator[Metric]:
        name = now.identity.name
        samples = now.samples()

        def family(metric: str, description: str, values: dict[int, float]) -> Metric:
            result = _kind(metric)(metric, description, labels=_LABELS)
            for rank, value in values.items():
                result.add_metric((name, now.node_of(rank), str(rank)), value)
            return result

        for metric, (attribute, description) in _SAMPLED.items():
            values = {rank: operator.attrgetter(attribute)(sample) for rank, (sample, _) in samples.items()}
            yield family(metric, description, {rank: value for rank, value in values.items() if value is not None})
        activities = now.activities()
        for metric, (attribute, description) in _OF_SCHEDULER.items():
            values = {activity.rank: operator.attrgetter(attribute)(activity) for activity in activities}
            yield family(metric, description, {rank: value for rank, value in values.items() if value is not None})
        yield family(AGE, "Time since the rank last reported", {rank: age_s for rank, (_, age_s) in samples.items()})
        yield family(KV_TOKENS, "The size of the rank's KV cache", dict(now.kv_tokens))
        returned = {
            rank: max(0.0, sample.cache.returned_bytes) for rank, (sample, _) in samples.items() if sample.cache
        }
        yield family(RETURNED, "How far the KV cache is below its size at boot", returned)
        clocks_hz = {rank: gpu.clock_mhz * 1e6 for rank, gpu in now.telemetry.gpus.items() if gpu.clock_mhz}
        yield family("tidegate_gpu_clock_hertz", "The clock of the rank's GPU", clocks_hz)
        slow = {rank: float(rank in now.slow_gpus) for rank in sorted({*clocks_hz, *now.slow_gpus})}
        yield family("tidegate_gpu_slow", "1 if the rank's GPU has stayed at a low clock under load", slow)
        yield _budget_items(now)

    def _of_engine(self, now: Snapshot) -> Iterator[Metric]:
        tuning = now.tuning
        cache = tuning.cache if tuning else None
        history = now.history
        family = functools.partial(_family, now.identity.name)
        yield family("tidegate_generation", "Launches of the engine", history.generation)
        # Zeros before a new controller has read the checkpoint would make the old restarts count again.
        restarts = history.restarts if history.device else {}
        yield family("tidegate_restarts_total", "Restarts of all ranks", restarts, "cause")
        yield family("tidegate_context_tokens", "The longest request", now.engine.context_tokens or None)
        largest_tokens = tuning.max_chunk_tokens if tuning else None
        yield family("tidegate_max_chunk_tokens", "The chunk at full speed", largest_tokens)
        least_tokens = cache.min_tokens if cache else None
        yield family("tidegate_kv_min_tokens", "The smallest KV cache that can be set", least_tokens)
        most_tokens = cache.max_tokens if cache else None
        yield family("tidegate_kv_max_tokens", "The largest KV cache that can be set", most_tokens)
        pinned = {knob: knob in tuning.pinned for knob in PARSERS} if tuning else {}
        if cache:
            pinned["kv_tokens"] = cache.pinned
        yield family("tidegate_knob_pinned", "1 for a knob that the tuner leaves alone", pinned, "knob")

    def _of_deployment(self, snapshots: Mapping[int, Snapshot]) -> Iterator[Metric]:
        now = snapshots[0]
        family = functools.partial(_family, now.identity.name)
        states = {state: state == state_of(snapshots) for state in get_args(State) if state != "idle"}
        yield family("tidegate_ready", "1 while the deployment serves", states["ready"])
        yield family("tidegate_state", "1 for the state that the deployment is in", states, "state")
        is_up = now.gateway.pid != 0 if now.gateway else None
        yield family("tidegate_gateway_up", "1 while the gateway answers", is_up)
        gateway = now.gateway if is_up else None
        for metric, (attribute, description, label) in _OF_GATEWAY.items():
            yield family(metric, description, getattr(gateway, attribute, None), label)
        keys = gateway.keys if gateway else ()
        for metric, (attribute, description) in _OF_KEY.items():
            yield family(metric, description, {key.name: operator.attrgetter(attribute)(key) for key in keys}, "key")
        yield from _histograms(now.identity.name, gateway or GatewayView())


def _of_replicas(snapshots: Mapping[int, Snapshot]) -> Iterator[Metric]:
    """A model that is stopped for lack of demand is not missed."""
    first = snapshots[0]
    wanted = {
        number: now
        for number, now in snapshots.items()
        if not now.identity.models and (now.state == "failed" or not now.is_idle)
    }

    def family(metric: str, description: str, values: Mapping[int, float]) -> Metric:
        labels = ["deployment", "replica", *(["model"] if first.identity.models else [])]
        result = _kind(metric)(metric, description, labels=labels)
        for number, value in values.items():
            model_name = snapshots[number].identity.model_name if number in snapshots else ""
            result.add_metric([first.identity.name, str(index_of(number)), model_name][: len(labels)], value)
        return result

    count = sum(now.identity.replicas for number, now in wanted.items() if index_of(number) == 0)
    yield _family(first.identity.name, "tidegate_wanted_replicas", "How many replicas the config asks for", count)
    ready = {number: now.state == "ready" for number, now in wanted.items()}
    yield family("tidegate_replica_ready", "1 while the replica serves", ready)
    views = first.gateway.replicas if first.gateway and first.gateway.pid else ()
    for metric, (attribute, description) in _OF_REPLICA.items():
        known = (view for view in views if view.replica in snapshots)
        yield family(metric, description, {view.replica: getattr(view, attribute) for view in known})


def _of_models(snapshots: Mapping[int, Snapshot]) -> Iterator[Metric]:
    first = snapshots[0]
    name = first.identity.name
    metric = "tidegate_model_state"
    states = GaugeMetricFamily(metric, "1 for the state that the model is in", labels=["deployment", "model", "state"])
    for model, replicas in by_model(snapshots).items():
        for state in get_args(State):
            states.add_metric([name, model, state], state == state_of_model(replicas))
    yield states
    views = first.gateway.models if first.gateway else ()
    for metric, (attribute, description) in _OF_MODEL.items():
        yield _family(name, metric, description, {view.name: getattr(view, attribute) for view in views}, "model")


def _family(
    deployment: str, metric: str, description: str, values: float | Mapping[str, float] | None, label: str = ""
) -> Metric:
    """Make a family with one value, or with one for each value of the label. None leaves it empty."""
    result = _kind(metric)(metric, description, labels=["deployment", label] if label else ["deployment"])
    if isinstance(values, Mapping):
        for key, value in values.items():
            result.add_metric([deployment, key], value)
    elif values is not None:
        result.add_metric([deployment], values)
    return result


def _budget_items(now: Snapshot) -> Metric:
    result = GaugeMetricFamily("tidegate_budget_bytes", "An item of the rank's budget", labels=(*_LABELS, "item"))
    budget = now.shown_budget
    for rank in budget.ranks if budget else ():
        labels = (now.identity.name, now.node_of(rank.rank), str(rank.rank))
        for item in rank.items:
            result.add_metric((*labels, item.name), item.bytes)
        result.add_metric((*labels, "kv"), rank.kv_bytes)
    return result


def _histograms(name: str, gateway: GatewayView) -> Iterator[Metric]:
    def histogram(
        metric: str, description: str, edges_s: Sequence[float], counts: Sequence[int], sum_s: float
    ) -> Metric:
        result = HistogramMetricFamily(metric, description, labels=["deployment"])
        if counts:
            edges = [*(str(float(edge_s)) for edge_s in edges_s), "+Inf"]
            result.add_metric([name], list(zip(edges, itertools.accumulate(counts), strict=True)), sum_s)
        return result

    yield histogram(
        "tidegate_gateway_first_token_seconds",
        "Time from a stream's request to its first text, with any wait for the engine",
        FIRST_TOKEN_BUCKETS_S,
        gateway.first_tokens,
        gateway.first_tokens_s,
    )
    description = "Time between two outputs of a stream"
    yield histogram("tidegate_gateway_gap_seconds", description, GAP_BUCKETS_S, gateway.gaps, gateway.gaps_s)


def _kind(metric: str) -> type[CounterMetricFamily | GaugeMetricFamily]:
    return CounterMetricFamily if metric.endswith("_total") else GaugeMetricFamily


def make_registry(board: Board, roster: Roster | None = None) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_DeploymentCollector(board, roster or Roster()))
    return registry


@contextlib.contextmanager
def metrics_server(listen: Address, board: Board, roster: Roster) -> Iterator[None]:
    try:
        server, _ = start_http_server(listen.port, listen.host, make_registry(board, roster))
    except OSError as error:
        raise TidegateError(f"metrics.listen: cannot listen on {listen}: {error.strerror}") from error
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
