import asyncio

import pytest

from tidegate.adapters.access import guard

PORT = 8000


def outcome(path, authorization=None, **more):
    """Returns "served", or the status or the closing code of the refusal."""
    headers = [(b"authorization", authorization)] if authorization else []
    scope = {"type": "http", "method": "POST", "path": path, "headers": headers, "server": ("127.0.0.1", PORT)}
    outcomes = []

    async def app(scope, receive, send):
        outcomes.append("served")

    async def send(message):
        outcomes.append(message.get("status") or message.get("code"))

    asyncio.run(guard.serve(app, ["sk-one", "sk-zwö"], PORT, scope | more, None, send))
    return outcomes[0]


@pytest.mark.parametrize(
    "path",
    ["/invocations", "/tokenize", "/pooling", "/score", "/health_generate", "/health/../score", "/metricsx", "/new"],
)
def test_a_route_needs_the_key_unless_it_is_known_to_compute_nothing(path):
    assert outcome(path) == 401
    assert outcome(path, b"Bearer sk-one") == outcome(path, "bearer sk-zwö".encode()) == "served"


@pytest.mark.parametrize("authorization", [b"Bearer ", b"Bearer sk-on", b"Basic sk-one", b"sk-one", b"Bearer \xff"])
def test_a_wrong_key_is_refused(authorization):
    assert outcome("/v1/completions", authorization) == 401


def test_probes_metrics_and_a_browsers_preflight_need_no_key():
    assert {outcome(path, method="GET") for path in ("/health", "/ready", "/ping", "/metrics")} == {"served"}
    assert outcome("/v1/completions", method="OPTIONS") == "served"


def test_a_root_path_opens_and_closes_the_same_routes():
    assert outcome("/llm/health", root_path="/llm") == outcome("/health", root_path="/llm") == "served"
    assert outcome("/llm/invocations", root_path="/llm") == outcome("/health/score", root_path="/health") == 401


def test_a_websocket_needs_the_key_on_any_path():
    assert outcome("/health", type="websocket") == 1008
    assert outcome("/v1/realtime", b"Bearer sk-one", type="websocket") == "served"


def test_an_app_that_the_engine_runs_for_its_peers_is_left_alone():
    assert outcome("/register", server=("127.0.0.1", PORT + 1)) == "served"
    assert outcome("/register", server=None) == 401
