"""Decide what Tidegate does in a launch, from the operator's mode, the layout and what the ranks' builds lack. Pure."""

import dataclasses
from collections.abc import Iterator, Mapping

from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.protocol.levers import MODES, Lacks, Lever, against_managing, describe, grant
from tidegate.adapters.protocol.messages import Capabilities, Confirmation, Hello, Lack
from tidegate.controller.boot.settings import BootSettings
from tidegate.controller.budget.ledger import HOST_KV_SHARE
from tidegate.controller.budget.shares import shares
from tidegate.controller.config.values import KvPin
from tidegate.controller.errors import Refusal


def decide(settings: BootSettings, hellos: Mapping[int, Hello], misfits: Lacks) -> Capabilities:
    engine, asked, stated = settings.engine, settings.mode, settings.stated_logits
    lacks: dict[Lever, str] = {}
    if misfit := misfits.get(Lever.RESIZE):
        lacks[Lever.RESIZE] = f"making a cache that can be resized failed with {misfit}"
    if misfit := misfits.get(Lever.KV):
        lacks |= dict.fromkeys((Lever.KV, Lever.PROBE, Lever.RESIZE), f"a managed boot failed with {misfit}")
    lacks |= {lack.lever: lack.reason for hello in hellos.values() for lack in hello.lacks}
    lacks |= {**settings.overridden, **engine.bars(settings.layout)}
    needed: dict[Lever, str] = {lever: why for lever, why in lacks.items() if stated and lever == Lever.LOGITS}
    if asked == "manage" and (needed := needed | dict(against_managing(lacks, settings.probe))):
        build = f"{engine.name} {hellos[0].engine_version}"
        raise Refusal(f"memory.mode: manage cannot be had on {build}, and auto does without:", *describe(needed))
    mode, levers = grant(asked, lacks, settings.probe)
    wanted = {*MODES[asked], *MODES[mode]} - {*([] if settings.probe else [Lever.PROBE])}
    if not (stated or settings.model.has_indexer):
        wanted.discard(Lever.LOGITS)
    off = tuple(Lack(lever, reason) for lever, reason in lacks.items() if lever in wanted)
    if mode == "manage" or (mode == "observe" and Lever.KV not in lacks):
        return Capabilities(mode, levers, True, off, settings.request.floor_bytes, settings.request.fraction)
    pin = settings.request.kv if Lever.CEILING in levers and settings.request.kv else KvPin()
    share = 1.0
    if settings.device == "cpu":
        is_bounded = settings.request.kv is not None or settings.limited
        share = (1 if is_bounded else HOST_KV_SHARE) / settings.layout.ranks_per_node
    return Capabilities(
        mode,
        levers,
        False,
        off,
        settings.request.floor_bytes,
        settings.request.fraction,
        share,
        kv_tokens=pin.tokens if engine.kv_pin_unit == "tokens" else None,
        kv_bytes=pin.bytes if engine.kv_pin_unit == "bytes" else None,
        logits_bytes=stated.size_bytes if stated and Lever.LOGITS in levers else None,
    )


def warnings(settings: BootSettings, capabilities: Capabilities) -> Iterator[str]:
    """Settings that have no effect under these capabilities."""
    if capabilities.mode == "guard" and settings.request.kv and not (capabilities.kv_tokens or capabilities.kv_bytes):
        engine = settings.engine
        yield f"memory.kv is not applied: a guarded {engine.name} takes it only in {engine.kv_pin_unit}"
    if capabilities.mode != "observe" and settings.stated_logits and Lever.LOGITS not in capabilities.levers:
        yield f"{settings.stated_logits.setting} is not applied: this build has no hook for the indexer's logits"


def for_cache(capabilities: Capabilities, confirmations: Mapping[int, Confirmation]) -> Capabilities:
    """Only the cache that the engine has made shows whether it can be resized."""
    if Lever.RESIZE not in capabilities.levers or all(confirmed.addresses for confirmed in confirmations.values()):
        return capabilities
    lack = Lack(Lever.RESIZE, max(confirmed.why_fixed for confirmed in confirmations.values()))
    levers = tuple(lever for lever in capabilities.levers if lever != Lever.RESIZE)
    return dataclasses.replace(capabilities, levers=levers, off=(*capabilities.off, lack))


def after_warm_up(capabilities: Capabilities, readings: Mapping[int, Reading]) -> Capabilities:
    """An engine that has sized its own cache may have left less than the floor. Steps then get half of what is left,
    or they would be held for memory that never comes."""
    short_bytes = -min(share.free_bytes for share in shares(readings, capabilities.floor_bytes).values())
    if capabilities.mode != "guard" or short_bytes < 0:
        return capabilities
    return dataclasses.replace(capabilities, floor_bytes=max(0, capabilities.floor_bytes - short_bytes) // 2)


def require_context(settings: BootSettings, capabilities: Capabilities, kv_tokens: int, context_tokens: int) -> None:
    """Refuse a guarded engine that has cut the stated context down to the cache that it has made, as SGLang does."""
    stated_tokens = settings.request.context_tokens or 0
    if capabilities.mode == "guard" and max(kv_tokens, context_tokens) < stated_tokens:
        raise Refusal(
            f"max_context_tokens: the engine has made a KV cache of only {kv_tokens:,} tokens, which cannot hold "
            f"{stated_tokens:,}; lower the context, or leave the cache more memory"
        )
