"""From a config to each supervisor's setup. Unlike `wiring`, this imports Ray."""

import functools
import hashlib
from collections.abc import Callable

from tidegate.controller.cluster.launcher import Launcher
from tidegate.controller.cluster.seating import Seating
from tidegate.controller.config.changes import revision_of
from tidegate.controller.config.models import Download
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.controller.fleet.step import Wanted
from tidegate.controller.fleet.target import Target
from tidegate.controller.processes import wiring
from tidegate.controller.processes.family import is_embedded
from tidegate.controller.replica.gateway_files import GatewayFiles
from tidegate.controller.replica.handover import LaunchSettings
from tidegate.controller.replica.setups import Setup
from tidegate.controller.replica.watch import Timeouts


def target(
    resolved: ResolvedConfig,
    model: str,
    device: str,
    keep: Callable[[], None] = lambda: None,
    seating: Seating | None = None,
) -> Target:
    """`keep` is called once the first replica has the config. `model` is what was fetched of a sole one."""
    all_settings = [sorted(config.settings().items()) for config in (resolved, *resolved.entries)]
    config_id = hashlib.sha256(repr(all_settings).encode()).hexdigest()
    downloads = {entry.model_name: Download(entry.model, entry.config.engine_args) for entry in resolved.entries}

    @functools.cache
    def setup_of(replica: int) -> Setup:
        own = resolved.of_replica(replica)
        launcher = Launcher(own, model)
        if own.listing:
            launcher = Launcher(own, own.model.source, seating, downloads[own.model_name] if is_embedded() else None)
        return _setup(own, launcher, device, config_id, (lambda: None) if replica else keep)

    def wanted(config: ResolvedConfig) -> Wanted:
        revisions = tuple(setup_of(replica).revision for replica in config.numbers)
        return Wanted(revisions, boots_singly=device == "cpu" and not config.listing)  # entries take turns anyway

    models = {entry.numbers.start: Target(setup_of, wanted(entry)) for entry in resolved.entries}
    return Target(setup_of, wanted(resolved), models=models)


def launch_settings(resolved: ResolvedConfig) -> LaunchSettings:
    return LaunchSettings(resolved.launch_settings(), resolved.launch_secrets)


def _setup(
    resolved: ResolvedConfig, launcher: Launcher, device: str, config_id: str, keep: Callable[[], None]
) -> Setup:
    config = resolved.config
    revision = revision_of(resolved)
    return Setup(
        wiring.identity_in_fleet(resolved, revision.shared),
        launcher,
        launch_settings(resolved),
        wiring.boot_settings(resolved, device),
        wiring.tuning_settings(resolved),
        Timeouts(config.stall_timeout_s, config.boot_timeout_s),
        config.listen if config.gateway.enabled else None,
        config.gateway.bounds,
        GatewayFiles(config.gateway, resolved.folder),
        config_id,
        revision,
        keep,
        config.standby,
        resolved.listing,
        tuple(resolved.listing.engine_names(config)) if resolved.listing else (),
    )
