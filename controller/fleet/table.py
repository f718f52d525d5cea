"""What the gateway is told of the replicas. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tidegate.controller.config.entries import base_of
from tidegate.controller.replica.setups import Setup
from tidegate.controller.state.incidents import LOST, STALLED, Incident
from tidegate.controller.state.snapshot import Snapshot
from tidegate.workers.gateway.directions import Death, Directions, EngineKeys, Gate, Listed, Load, Upstream


@dataclass(frozen=True)
class Entry:
    number: int
    now: Snapshot
    setup: Setup
    key: str | None = None  # of its launch
    client_keys: EngineKeys | None = None

    @property
    def model(self) -> str:
        return model_of(self.setup)


def model_of(setup: Setup) -> str:
    return f"{setup.identity.engine} {setup.identity.model}"


def directions(entries: Sequence[Entry], wanted: Mapping[int, Setup], stopping: bool, at_s: float) -> Directions | None:
    """Return the gateway's directions, or None until a preflight has passed or every running engine has been found.

    The first entry is the first replica's, whose config is the gateway's. `wanted` has each model's, by its base. While
    a change brings other weights, new requests go to those as soon as they serve, so that no name works by chance.
    """
    first = entries[0]
    setup = first.setup
    is_adopting = any(entry.now.history.serving and entry.now.site is None for entry in entries)
    if not first.now.history.generation or (is_adopting and not stopping):
        return None
    by_base: dict[int, list[Entry]] = {base: [] for base in wanted}
    for entry in entries:
        by_base.setdefault(base_of(entry.number), []).append(entry)
    serving = [entry for base, replicas in by_base.items() for entry in _serving(replicas, wanted.get(base))]
    if stopping or first.now.state == "failed":
        gate = Gate.CLOSING
    elif serving:
        gate = Gate.OPEN
    else:
        gate = Gate.HOLDING
    upstreams = [upstream for entry in entries if (upstream := _upstream(entry)) and not _cannot_launch(entry, at_s)]
    serving_numbers = {entry.number for entry in serving}
    has_choice = len(serving) > len({base_of(number) for number in serving_numbers})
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
        engine_keys=_client_keys([replicas for base, replicas in by_base.items() if base]),
        key_names=setup.gateway_files.key_names,
        request_log=setup.gateway_files.request_log,
        away=tuple(upstream.replica for upstream in upstreams if upstream.replica not in serving_numbers),
        loads=tuple(_load(entry) for entry in serving if entry.now.site) if has_choice else (),
        models=tuple(_listed(replicas, wanted.get(base)) for base, replicas in by_base.items() if base),
    )


def _client_keys(models: Sequence[Sequence[Entry]]) -> EngineKeys | None:
    """Return the keys that any of the engines asks for, or None while it is not known whether one does.

    The gateway then keeps its last keys, and without any it lets nothing pass.
    """
    known = [entry.client_keys for replicas in models for entry in replicas if entry.client_keys]
    api_keys = tuple(dict.fromkeys(key for keys in known for key in keys.api_keys))
    admin_keys = tuple(dict.fromkeys(key for keys in known for key in keys.admin_keys))
    have_all_told = all(
        replicas and all(entry.client_keys or entry.now.state == "failed" for entry in replicas) for replicas in models
    )
    return EngineKeys(api_keys, admin_keys) if api_keys or (known and have_all_told) else None


def _serving(replicas: Sequence[Entry], wanted: Setup | None) -> list[Entry]:
    serving = [entry for entry in replicas if entry.now.history.serving]
    return [entry for entry in serving if wanted and entry.model == model_of(wanted)] or serving


def _listed(replicas: Sequence[Entry], wanted: Setup | None) -> Listed:
    """The names for clients are the wanted config's at once. Those for the engine are of the one that runs."""
    running = min(replicas, key=lambda entry: not entry.now.history.serving).setup if replicas else wanted
    assert running is not None and running.listing is not None
    listing = (wanted and wanted.listing) or running.listing
    has_failed = bool(replicas) and all(entry.now.state == "failed" for entry in replicas)
    return Listed(
        listing.name,
        tuple(entry.number for entry in replicas),
        tuple(listing.aliases),
        running.engine_names,
        is_idle=listing.is_on_demand and not has_failed,
        failure=f"{listing.name} cannot be served: {replicas[0].now.detail}" if has_failed else "",
        is_removed=wanted is None,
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


def _cannot_launch(entry: Entry, at_s: float) -> bool:
    """Tell whether it has long waited for a node that is fit. The gateway keeps requests for any that it is told of."""
    phases = entry.now.phases
    if phases.running != "placement":
        return False
    return phases.seconds.get(phases.running, 0) + at_s - phases.since > entry.setup.timeouts.stall_s


def _load(entry: Entry) -> Load:
    groups = entry.now.activities()
    cache_usage = max((group.cache_usage or 0 for group in groups), default=0)
    return Load(entry.number, sum(group.queued_requests for group in groups), round(cache_usage, 2))
