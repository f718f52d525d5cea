"""What the engine and the gateway are working on, as the admin API's messages."""

import dataclasses
from collections.abc import Sequence

from tidegate.adapters.protocol.messages import Activity
from tidegate.controller.admin import admin_pb2 as pb
from tidegate.workers.gateway.directions import ERROR_EVENT, REJECTED, SERVER_ERROR, GatewayView, KeyView


def activity(groups: Sequence[Activity]) -> pb.Activity | None:
    if not groups:
        return None
    prefills = sorted((prefill for group in groups for prefill in group.prefills), key=lambda prefill: -prefill.age_s)
    prompt_tokens = sum(group.recent_prompt_tokens for group in groups)
    cached_tokens = sum(group.recent_cached_tokens for group in groups)
    return pb.Activity(
        queued_requests=sum(group.queued_requests for group in groups),
        queued_tokens=sum(group.queued_tokens for group in groups),
        longest_queued_s=max(group.longest_queued_s for group in groups),
        prefilling_requests=sum(group.prefilling_requests for group in groups),
        decoding_requests=sum(group.decoding_requests for group in groups),
        prefill_left_tokens=sum(group.prefill_left_tokens for group in groups),
        prefills=[pb.Prefill(**dataclasses.asdict(prefill)) for prefill in prefills],
        prefill_tokens_per_s=sum(group.prefill_tokens_per_s for group in groups),
        output_tokens_per_s=sum(group.output_tokens_per_s for group in groups),
        cache_usage=max((group.cache_usage for group in groups if group.cache_usage is not None), default=None),
        cache_hit_rate=cached_tokens / prompt_tokens if prompt_tokens else None,
    )


def gateway(view: GatewayView) -> pb.Gateway:
    errors = view.engine_errors_total
    return pb.Gateway(
        pid=view.pid,
        running_requests=view.running,
        held_requests=view.held,
        kept_bytes=view.kept_bytes,
        resumed_requests=sum(view.resumed_total.values()),
        failed_requests=sum(view.failed_total.values()),
        engine_errors=errors.get(SERVER_ERROR, 0) + errors.get(ERROR_EVENT, 0),
        rejected_requests=errors.get(REJECTED, 0),
        keys=_keys(view.keys),
        **dataclasses.asdict(view.latencies),
    )


def _keys(keys: Sequence[KeyView]) -> list[pb.KeyUse]:
    active = [key for key in keys if key.open_requests or key.recent.requests or key.recent.computed_tokens]
    all_tokens = max(1, sum(key.recent.computed_tokens for key in active))
    return [
        pb.KeyUse(
            name=key.name,
            open_requests=key.open_requests,
            share=key.recent.computed_tokens / all_tokens,
            **dataclasses.asdict(key.recent),
        )
        for key in sorted(active, key=lambda key: -key.recent.computed_tokens)
    ]
