"""From a config to each supervisor's setup. Unlike `wiring`, this imports Ray."""

import functools
import hashlib
from collections.abc import Callable

from tidegate.controller.cluster.launcher import Launcher
from tidegate.controller.config.changes import revision_of
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.controller.fleet.keeper import Target
from tidegate.controller.fleet.step import Wanted
from tidegate.controller.processes import wiring
from tidegate.controller.replica.gateway_files import GatewayFiles
from tidegate.controller.replica.handover import LaunchSettings
from tidegate.controller.replica.setups import Setup
from tidegate.controller.replica.watch import Timeouts


def target(resolved: ResolvedConfig, model: str, device: str, keep: Callable[[], None] = lambda: None) -> Target:
    """`keep` is called once the first replica has the config."""
    config_id = hashlib.sha256(repr(sorted(resolved.settings().items())).encode()).hexdigest()

    @functools.cache
    def setup_of(replica: int) -> Setup:
        return _setup(resolved.of_replica(replica), model, device, config_id, (lambda: None) if replica else keep)

    revisions = tuple(setup_of(replica).revision for replica in range(resolved.config.replicas))
    return Target(setup_of, Wanted(revisions, boots_singly=device == "cpu"))


def launch_settings(resolved: ResolvedConfig) -> LaunchSettings:
    return LaunchSettings(resolved.launch_settings(), resolved.launch_secrets)


def _setup(resolved: ResolvedConfig, model: str, device: str, config_id: str, keep: Callable[[], None]) -> Setup:
    config = resolved.config
    revision = revision_of(resolved)
    return Setup(
        wiring.identity(config, resolved.replica, revision.shared),
        Launcher(resolved, model),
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
    )
