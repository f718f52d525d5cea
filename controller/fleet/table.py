"""What the gateway is told of the replicas. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from tidegate.controller.replica.setups import Setup
from tidegate.controller.state.incidents import LOST, STALLED, Incident
from tidegate.controller.state.snapshot import Snapshot
from tidegate.workers.gateway.directions import Death, Directions, Gate, Load, Upstream


@dataclass(frozen=True)
class Entry:
    number: int
    now: Snapshot
    setup: Setup
    key: str | None = None  # of its launch

    @property
    def model(self) -> str:
        return model_of(self.setup)


def model_of(setup: Setup) -> str:
    return f"{setup.identity.engine} {setup.identity.model}"


def directions(entries: Sequence[Entry], wanted_model: str, stopping: bool) -> Directions | None:
    """Return the gateway's directions, or None until a preflight has passed or every running engine has been found.

    The first entry is the first replica's, whose config is the gateway's. While a change brings another model, new
    requests go to that as soon as it serves, so that a model's name does not work by chance.
    """
    first = entries[0]
    setup = first.setup
    is_adopting = any(entry.now.history.serving and entry.now.site is None for entry in entries)
    if not first.now.history.generation or (is_adopting and not stopping):
        return None
    serving = [entry for entry in entries if entry.now.history.serving]
    serving = [entry for entry in serving if entry.model == wanted_model] or serving
    if stopping or first.now.state == "failed":
        gate = Gate.CLOSING
    elif serving:
        gate = Gate.OPEN
    else:
        gate = Gate.HOLDING
    upstreams = [upstream for upstream in map(_upstream, entries) if upstream]
    serving_numbers = {entry.number for entry in serving}
    return Directions(
        gate,
        setup.gateway,
        setup.bounds,
        tuple(upstreams),
        tuple(
            death_of(incident, entry.setup.timeouts.stall_s, entry.number)
            for entry in entries
            for incident in entry.now.history.incidents
        ),
        setup.config_id,
        setup.gateway_files.key_digests,
        setup.gateway_files.certificate,
        setup.gateway_files.unread,
        first.now.detail if first.now.state == "failed" else "",
        key_names=setup.gateway_files.key_names,
        request_log=setup.gateway_files.request_log,
        away=tuple(upstream.replica for upstream in upstreams if upstream.replica not in serving_numbers),
        loads=tuple(_load(entry) for entry in serving if entry.now.site) if len(serving) > 1 else (),
    )


def death_of(incident: Incident, stall_timeout_s: float, replica: int = 0) -> Death:
    """Describe an incident to the gateway. No request is to blame for a worker, a node or a link that is lost."""
    return Death(
        incident.generation,
        incident.message,
        counts=incident.cause != LOST,
        unnoticed_s=stall_timeout_s if incident.cause == STALLED else 0,
        replica=replica,
        is_unexplained=incident.is_unexplained,
    )


def _upstream(entry: Entry) -> Upstream | None:
    site = entry.now.site
    if site is None or site.engine is None:
        return None
    health_path = entry.setup.boot.engine.ready_paths[0]
    generation = entry.now.history.generation
    revision = entry.setup.revision.shared
    return Upstream(generation, site.engine, health_path, entry.model, entry.number, revision, entry.key)


def _load(entry: Entry) -> Load:
    groups = entry.now.activities()
    cache_usage = max((group.cache_usage or 0 for group in groups), default=0)
    return Load(entry.number, sum(group.queued_requests for group in groups), round(cache_usage, 2))
