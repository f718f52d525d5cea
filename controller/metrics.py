"""The Prometheus metrics, and the tuner's reading of them."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tidegate.adapters.messages import Sample
from tidegate.controller.deployment import Deployment
from tidegate.controller.tuner import RankMemory

_LABELS = ("deployment", "node", "rank")
_AVAILABLE, _AGE = "tidegate_memory_available_bytes", "tidegate_sample_age_seconds"

_SAMPLED: dict[str, tuple[str, Callable[[Sample], int]]] = {
    "tidegate_memory_reserved_bytes": (
        "Memory that the rank holds, its cache included",
        lambda s: s.reading.reserved_bytes,
    ),
    "tidegate_memory_allocated_bytes": ("Memory that the rank has in use", lambda s: s.reading.allocated_bytes),
    _AVAILABLE: ("Memory that the rank could still take", lambda s: s.reading.usable_bytes),
    "tidegate_memory_reserved_peak_bytes": ("The most reserved in the last 30 s", lambda s: s.peak_reserved_bytes),
    "tidegate_memory_allocated_peak_bytes": ("The most allocated in the last 30 s", lambda s: s.peak_allocated_bytes),
    "tidegate_memory_floor_bytes": ("Memory that is to stay available", lambda s: s.knobs.floor_bytes),
    "tidegate_chunk_tokens": ("The chunk size that the rank applied", lambda s: s.knobs.chunk_tokens),
    "tidegate_empty_cache_tokens": (
        "The release threshold that the rank applied",
        lambda s: s.knobs.empty_cache_tokens,
    ),
    "tidegate_prefill_steps_total": ("Prefill steps run", lambda s: s.prefill_steps),
    "tidegate_prefill_tokens_total": ("Tokens in those steps", lambda s: s.prefill_tokens),
    "tidegate_empty_cache_total": ("Releases of cached memory", lambda s: s.releases),
    "tidegate_governor_faults_total": ("Errors in Tidegate's own code in the rank", lambda s: s.faults),
}


class _DeploymentCollector(Collector):
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    def collect(self) -> Iterator[Metric]:
        deployment = self._deployment
        name, samples = deployment.config.deployment_name, deployment.samples()

        def family(metric: str, description: str, values: dict[int, float]) -> Metric:
            kind = CounterMetricFamily if metric.endswith("_total") else GaugeMetricFamily
            result = kind(metric, description, labels=_LABELS)
            for rank, value in values.items():
                result.add_metric((name, deployment.node_of(rank), str(rank)), value)
            return result

        for metric, (description, read) in _SAMPLED.items():
            yield family(metric, description, {rank: read(sample) for rank, (sample, _) in samples.items()})
        yield family(_AGE, "Time since the rank last reported", {rank: age_s for rank, (_, age_s) in samples.items()})
        yield family("tidegate_kv_tokens", "The size of the rank's KV cache", dict(deployment.kv_tokens))
        ready = GaugeMetricFamily("tidegate_ready", "1 while the deployment serves", labels=["deployment"])
        ready.add_metric([name], deployment.state == "ready")
        yield ready


def make_registry(deployment: Deployment) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_DeploymentCollector(deployment))
    return registry


def read_memory(registry: CollectorRegistry) -> dict[int, RankMemory]:
    """What the tuner goes by: the same figures that a scrape gets."""
    series = {
        metric.name: {int(sample.labels["rank"]): sample.value for sample in metric.samples}
        for metric in registry.collect()
        if metric.name in (_AVAILABLE, _AGE)
    }
    return {rank: RankMemory(int(value), series[_AGE][rank]) for rank, value in series[_AVAILABLE].items()}
