"""From a config to the supervisor's setup. Unlike `wiring`, this imports Ray."""

import hashlib
from collections.abc import Callable

from tidegate.controller.cluster.launcher import Launcher
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.controller.processes import wiring
from tidegate.controller.replica.gateway_files import GatewayFiles
from tidegate.controller.replica.handover import LaunchSettings
from tidegate.controller.replica.setups import Setup
from tidegate.controller.replica.watch import Timeouts


def setup(resolved: ResolvedConfig, model: str, device: str, keep: Callable[[], None] = lambda: None) -> Setup:
    config = resolved.config
    return Setup(
        wiring.identity(config),
        Launcher(resolved, model),
        launch_settings(resolved),
        wiring.boot_settings(resolved, device),
        wiring.tuning_settings(resolved),
        Timeouts(config.stall_timeout_s, config.boot_timeout_s),
        config.listen if config.gateway.enabled else None,
        config.gateway.bounds,
        GatewayFiles(config.gateway, resolved.folder),
        hashlib.sha256(repr(sorted(resolved.settings().items())).encode()).hexdigest(),
        keep,
        config.standby,
    )


def launch_settings(resolved: ResolvedConfig) -> LaunchSettings:
    return LaunchSettings(resolved.launch_settings(), resolved.launch_secrets)
