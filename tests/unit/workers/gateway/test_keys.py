"""Keys and TLS in the gateway's process."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.faulty_engine import Rig, counted, make_certificate, status_of
from tests.support.serve import eventually
from tidegate.controller.config.gateway_access import read_certificate
from tidegate.controller.config.schema import Tls
from tidegate.workers.gateway.directions import EngineKeys, digest_of


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def name_keys(rig, *keys):
    rig.more["key_digests"] = tuple(map(digest_of, keys))
    rig.view()


def launch(rig, key, **options):
    rig.link.engine_keys = EngineKeys(gateway_key=key)
    return rig.boot(key=key, **options)


@pytest.fixture(scope="module")
def closed():
    with Rig() as rig:
        rig.link.engine_keys = EngineKeys(("first", "second"), ("admin",), "first")
        name_keys(rig, "named")
        rig.boot(key="first")
        yield rig


def headers_at_engine(rig, path, headers, method="GET"):
    status, _, body = rig.ask(f"{path}?open", method=method, headers=headers)
    assert status == 200
    return json.loads(body)["headers"]


@pytest.mark.parametrize(
    "headers",
    [bearer("first"), bearer("second"), {"Authorization": "bearer  named"}, bearer("unused") | {"x-api-key": "named"}],
)
def test_any_valid_key_reaches_the_engine_as_the_engine_s(closed, headers):
    seen = headers_at_engine(closed, "/v1/messages", headers)
    assert seen["Authorization"] == "Bearer first" and "named" not in str(seen)


def test_the_admin_key_reaches_the_engine_as_it_is(closed):
    assert headers_at_engine(closed, "/flush_cache", bearer("admin"))["Authorization"] == "Bearer admin"


@pytest.mark.parametrize(
    "headers",
    [{}, bearer(""), bearer("firs"), bearer("f\xefrst"), bearer(digest_of("named")), {"Authorization": "Basic first"}],
)
@pytest.mark.parametrize(
    "path", ["/invocations", "/v1/models", "/abort_request", "/health/../generate", "/health_generate"]
)
def test_no_route_passes_without_a_valid_key(closed, path, headers):
    status, answered, body = closed.ask(f"{path}?open", "{}", headers=headers)
    assert (status, answered["WWW-Authenticate"], json.loads(body)["error"]["type"]) == (401, "Bearer", "unauthorized")


def test_a_websocket_needs_a_key_too(closed):
    assert closed.ask("/socket?open", headers={"Upgrade": "websocket", "Connection": "Upgrade"})[0] == 401


def test_health_metrics_and_preflights_need_no_key_and_are_given_none(closed):
    assert closed.ask("/health")[0] == 200
    assert "Authorization" not in headers_at_engine(closed, "/metrics", {})
    assert "Authorization" not in headers_at_engine(closed, "/v1/completion", {}, "OPTIONS")


def test_while_the_engine_is_away_a_wrong_key_is_refused_before_its_body_and_takes_no_place():
    with Rig() as rig:
        rig.link.engine_keys = EngineKeys(("right",), gateway_key="right")
        rig.view()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: 1000000\r\nExpect: 100-continue\r\n\r\n"
        assert status_of(rig.send(head)) == 401 and rig.ask("/v1/models", method="OPTIONS")[0] == 503
        assert (rig.view().held_total, rig.view().kept_bytes) == (0, 0)


def test_nothing_passes_while_the_engine_s_keys_are_unknown_and_known_ones_outlast_their_worker():
    rig = Rig()
    rig.link.engine_keys = None
    with rig:
        engine = rig.boot()
        assert rig.complete()[0] == 503 and engine.arrivals == []
        rig.link.engine_keys = EngineKeys(("right",), gateway_key="right")
        rig.view()
        rig.link.engine_keys = None
        rig.view()
        assert rig.complete()[0] == 401
        rig.headers = bearer("right")
        assert rig.complete()[0] == 200


def test_held_and_resumed_requests_get_the_next_launch_s_key_unless_theirs_is_revoked():
    with Rig() as rig, ThreadPoolExecutor() as pool:
        name_keys(rig, "kept", "revoked")
        launch(rig, "launch-1", gate=4)
        assert rig.ask("/v1/models", headers=bearer("launch-1"))[0] == 401
        rig.headers = bearer("kept")
        resumed = pool.submit(rig.stream)
        eventually(lambda: sum(rig.view().first_tokens))
        rig.end()
        held = [pool.submit(rig.ask, "/v1/other", "{}", headers=bearer(key)) for key in ("kept", "revoked")]
        eventually(lambda: rig.view().held == 3)
        assert [rig.ask("/v1/models", headers=bearer(key))[0] for key in ("kept", "wrong")] == [200, 401]
        name_keys(rig, "kept")
        launch(rig, "launch-2")
        assert resumed.result()[0] == counted(10) and [answer.result()[0] for answer in held] == [200, 401]
        rig.more |= {"key_digests": (), "unread": ("key_digests",)}  # a new controller cannot read the file
        rig.view()
        assert rig.complete()[0] == 200
        del rig.more["unread"]
        name_keys(rig)
        assert rig.complete()[0] == 401


@pytest.mark.parametrize(
    ("next_keys", "statuses"), [(EngineKeys(("new",), gateway_key="new"), [401, 401]), (EngineKeys(), [200, 200])]
)
def test_named_keys_that_an_apply_drops_hold_until_its_launch(next_keys, statuses):
    def ask():
        return [rig.ask("/v1/models", headers=bearer(key))[0] for key in ("named", "wrong")]

    with Rig() as rig:
        name_keys(rig, "named")
        launch(rig, "launch-1")
        del rig.more["key_digests"]
        rig.view()
        assert ask() == [200, 401]
        rig.end()
        rig.link.engine_keys = next_keys
        rig.boot()
        assert ask() == statuses


def test_it_speaks_only_tls_and_a_renewed_certificate_cuts_no_stream(tmp_path):
    def renew():
        rig.tls = make_certificate(tmp_path)
        rig.more["certificate"] = read_certificate(Tls(cert_file="cert.pem", key_file="key.pem"), tmp_path)

    rig = Rig()
    renew()
    with rig, ThreadPoolExecutor() as pool:
        engine, old = rig.boot(gate=4), rig.tls
        running = pool.submit(rig.stream)
        eventually(lambda: engine.running)
        renew()
        rig.view()
        engine.gate = 10
        assert running.result()[0] == rig.stream()[0] == counted(10)
        assert headers_at_engine(rig, "/v1/models/", {})["X-Forwarded-Proto"] == "https"
        assert rig.complete(max_tokens=1, padding="a" * 1_000_000, gate=1)[0] == 200
        for rig.tls, error in ((old, ssl.SSLCertVerificationError), (None, ConnectionError)):
            with pytest.raises(error):
                rig.ask("/health")
