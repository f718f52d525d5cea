from tidegate.adapters.protocol.activity import Prefill
from tidegate.adapters.protocol.messages import Activity
from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.admin import traffic_views
from tidegate.controller.admin.client import as_json
from tidegate.controller.cli import live, traffic
from tidegate.workers.gateway.directions import GatewayView, KeyCounts, KeyView, Latencies

GROUPS = [
    Activity(0, 2, 600, 3.5, 1, 4, 60_000, (Prefill(100_000, 40_000, 10_000, 12),), 0.8, prefill_tokens_per_s=4000),
    Activity(
        2, 1, 100, 0.2, cache_usage=0.1, output_tokens_per_s=95, recent_prompt_tokens=400, recent_cached_tokens=100
    ),
]
KEYS = (
    KeyView("ci", 1, KeyCounts(), KeyCounts(3, 1000, 800, 50)),
    KeyView("gone", 0, KeyCounts(9, 9, 9, 9), KeyCounts()),
    KeyView("laptop", 6, KeyCounts(), KeyCounts(1, 700, 0, 50)),
)


def status(groups, view):
    return as_json(pb.Status(activity=traffic_views.activity(groups), gateway=traffic_views.gateway(view)))


def test_the_summary_tells_why_it_is_slow_over_all_groups():
    errors = {"4xx": 5, "5xx": 1, "event": 2}
    view = GatewayView(1, running=8, latencies=Latencies(0.25, 11, 0.04, 2.5), keys=KEYS, engine_errors_total=errors)
    assert list(traffic.summary(status(GROUPS, view))) == [
        "Requests  8 running, 0 held, 0 resumed, 0 failed",
        "Errors    3 of the engine's own; 5 requests that it rejected",
        "Queue     3 waiting (700 tokens, for up to 3.5 s), 1 prefilling, 4 decoding",
        "Prefill   40,000 of 100,000 tokens after 12.0 s",
        "Speed     4,000 prefilled and 95 generated tokens a second",
        "Cache     80% in use; 25% of prompt tokens were hits",
        "Streams   first token after 250 ms, 95% within 11.0 s; mean gap 40 ms; longest gap 2.5 s",
        "Keys      laptop 75%, ci 25%",
    ]
    top = live.Picture().draw_top(status(GROUPS, view))
    assert "▒" * 4 + "█" * 12 + "·" * 24 in top and "laptop" in top and "gone" not in top


def test_what_is_not_known_is_not_shown_as_zero():
    assert list(traffic.summary(status([], GatewayView()))) == []
    lines = traffic.summary(status([Activity(0)], GatewayView(1)))
    assert [line.split()[0] for line in lines] == ["Requests", "Queue", "Speed"]
