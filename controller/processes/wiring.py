"""From the config to the few settings that each part needs."""

import dataclasses
import functools

from tidegate.controller.boot.settings import BootSettings, StatedLogits
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.config import spelling
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.controller.config.schema import Config
from tidegate.controller.state.snapshot import Identity
from tidegate.controller.tuning.knobs import LOGITS
from tidegate.controller.tuning.settings import TuningSettings
from tidegate.workers.engines import ENGINES


def identity_in_fleet(resolved: ResolvedConfig, revision: str) -> Identity:
    plain = identity(resolved.config)
    return dataclasses.replace(
        plain,
        settings=resolved.settings() if resolved.entries else plain.settings,
        replica=resolved.replica,
        revision=revision,
        model_name=resolved.model_name,
        is_on_demand=resolved.listing is not None and resolved.listing.is_on_demand,
        models=tuple(entry.model_name for entry in resolved.entries),
    )


def identity(config: Config) -> Identity:
    settings = dict(spelling.flatten("", config))
    return Identity(
        config.deployment_name,
        config.engine,
        config.model,
        config.mode,
        config.layout,
        config.drain_timeout_s,
        settings,
        replicas=config.replicas,
    )


def tuning_settings(resolved: ResolvedConfig) -> TuningSettings:
    config = resolved.config
    return TuningSettings(
        engine_logits_bytes=ENGINES[config.engine].logits_bytes,
        min_chunk_tokens=config.prefill.min_chunk_tokens,
        max_pause_s=config.prefill.max_pause_s,
        prefill_share=config.prefill.share,
        has_indexer=resolved.model.shape.has_indexer,
        hand_tuning=resolved.hand_tuning,
        prometheus_url=config.metrics.prometheus_url,
    )


def boot_settings(resolved: ResolvedConfig, device: str) -> BootSettings:
    config, engine = resolved.config, ENGINES[resolved.config.engine]
    return BootSettings(
        engine=engine,
        model=resolved.model.shape,
        layout=config.layout,
        device=device,
        mode=config.memory.mode,
        timeout_s=config.boot_timeout_s,
        probe=config.memory.probe,
        limited=config.memory.limit is not None,
        request=BudgetRequest(
            config.memory.floor_bytes(),
            config.memory.kv,
            config.max_context_tokens,
            min_chunk_tokens=config.prefill.min_chunk_tokens,
            on_cpu=device == "cpu",
            fraction=config.memory.fraction,
        ),
        chunk_tokens=config.launch_chunk_tokens(device),
        stated_requests=engine.stated_requests(config.engine_args),
        stated_logits=_stated_logits(resolved),
        state_folder=resolved.state_folder,
        fingerprint=functools.partial(resolved.fingerprint, device),
        memory_fingerprint=resolved.memory_fingerprint(device),
        ranks_fingerprint=resolved.ranks_fingerprint(device),
        overridden=engine.overridden(config.engine_args),
    )


def _stated_logits(resolved: ResolvedConfig) -> StatedLogits | None:
    if LOGITS in (hand_tuning := resolved.hand_tuning).pins:
        return StatedLogits(hand_tuning.pins[LOGITS], f"env: {hand_tuning.variables[LOGITS]}")
    size_bytes = resolved.config.prefill.max_logits_bytes
    return StatedLogits(size_bytes, "prefill.max_logits_bytes") if size_bytes else None
