"""The lines of `status` and `top` that tell why a request is slow."""

from collections.abc import Iterator, Mapping
from typing import Any

Plain = Mapping[str, Any]

SHOWN_IN_LINE = 3  # prefills and keys; `top` has tables of all


def summary(status: Plain, has_tables: bool = False) -> Iterator[str]:
    """With `has_tables`, the prefills and the keys are left to those."""
    gateway = status["gateway"] if status["gateway"] and status["gateway"]["pid"] else None
    if gateway:
        counts = (f"{gateway[f'{kind}_requests']:,} {kind}" for kind in ("running", "held", "resumed", "failed"))
        yield f"Requests  {', '.join(counts)}"
    if gateway and (gateway["engine_errors"] or gateway["rejected_requests"]):
        failed, rejected = gateway["engine_errors"], gateway["rejected_requests"]
        yield f"Errors    {failed:,} of the engine's own; {rejected:,} requests that it rejected"
    if activity := status["activity"]:
        yield f"Queue     {_queue(activity)}"
        if activity["prefills"] and not has_tables:
            yield f"Prefill   {_prefills(activity)}"
        rates = activity["prefill_tokens_per_s"], activity["output_tokens_per_s"]
        yield f"Speed     {rates[0]:,.0f} prefilled and {rates[1]:,.0f} generated tokens a second"
        if cache := list(_cache(activity)):
            yield f"Cache     {'; '.join(cache)}"
    if gateway and (latencies := list(_latencies(gateway))):
        yield f"Streams   {'; '.join(latencies)}"
    if gateway and len(gateway["keys"]) > 1 and not has_tables:
        shares = (f"{key['name']} {key['share']:.0%}" for key in gateway["keys"][:SHOWN_IN_LINE])
        yield f"Keys      {', '.join(shares)}{_more(len(gateway['keys']))}"


def seconds(time_s: float) -> str:
    return f"{time_s * 1000:.0f} ms" if time_s < 1 else f"{time_s:,.1f} s"


def _queue(activity: Plain) -> str:
    waiting = f"{activity['queued_requests']:,} waiting"
    if activity["queued_requests"]:
        waiting += f" ({activity['queued_tokens']:,} tokens, for up to {seconds(activity['longest_queued_s'])})"
    return f"{waiting}, {activity['prefilling_requests']:,} prefilling, {activity['decoding_requests']:,} decoding"


def _prefills(activity: Plain) -> str:
    shown = (
        f"{prefill['done_tokens']:,} of {prefill['prompt_tokens']:,} tokens after {seconds(prefill['age_s'])}"
        for prefill in activity["prefills"][:SHOWN_IN_LINE]
    )
    return "; ".join(shown) + _more(activity["prefilling_requests"])


def _cache(activity: Plain) -> Iterator[str]:
    if activity["cache_usage"] is not None:
        yield f"{activity['cache_usage']:.0%} in use"
    if activity["cache_hit_rate"] is not None:
        yield f"{activity['cache_hit_rate']:.0%} of prompt tokens were hits"


def _latencies(gateway: Plain) -> Iterator[str]:
    if (median_s := gateway["first_token_median_s"]) is not None:
        yield f"first token after {seconds(median_s)}, 95% within {seconds(gateway['first_token_p95_s'])}"
    if gateway["mean_gap_s"] is not None:
        yield f"mean gap {seconds(gateway['mean_gap_s'])}"
    if gateway["longest_gap_s"] is not None:
        yield f"longest gap {seconds(gateway['longest_gap_s'])}"


def _more(count: int) -> str:
    return f", and {count - SHOWN_IN_LINE:,} more" if count > SHOWN_IN_LINE else ""
