"""What the gateway's process counts of its requests, and writes to the request log."""

import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.faulty_engine import Rig, completion, counted
from tests.support.serve import eventually
from tidegate.workers.gateway.directions import EngineKeys, KeyCounts, digest_of


@pytest.fixture
def log(tmp_path):
    return tmp_path / "logs/requests.jsonl"


@pytest.fixture
def rig(log):
    with Rig() as rig:
        rig.more["request_log"] = str(log)
        yield rig


def lines_of(log, count):
    eventually(lambda: log.exists() and log.read_text().count("\n") == count)
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_each_key_has_its_requests_and_tokens_and_the_log_has_no_prompt_and_no_key(rig, log):
    rig.link.engine_keys = EngineKeys(("sk-engine",), gateway_key="sk-engine")
    rig.more |= {"key_digests": (digest_of("sk-ci"),), "key_names": {digest_of("sk-ci"): "ci"}}
    rig.boot(key="sk-engine")
    rig.headers = {"Authorization": "Bearer sk-ci"}
    assert rig.stream("a secret", 5)[0] == counted(5)
    status, headers, _ = rig.ask("/v1/completions?q=secret", json.dumps({"prompt": "secret", "max_tokens": 7}))
    assert status == 200 and "tidegate" not in str(headers).lower()
    rig.headers = {"x-api-key": "sk-engine"}
    rig.complete("abc", 1)
    totals = {key.name: key.total for key in rig.view().keys}
    assert totals == {"ci": KeyCounts(2, 14, 2, 12), "(unnamed)": KeyCounts(1, 3, 1, 1)}
    stream, whole, _ = lines_of(log, 3)
    expected = {"key": "ci", "path": "/v1/completions", "status": 200, "outcome": "served", "cached_tokens": 1}
    assert stream.items() >= (expected | {"prompt_tokens": 8, "output_tokens": 5}).items()
    assert whole.items() >= (expected | {"prompt_tokens": 6, "output_tokens": 7, "first_token_s": None}).items()
    assert "secret" not in log.read_text() and "sk-" not in log.read_text()
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


def test_a_gap_shows_while_it_lasts_and_a_resumed_stream_counts_once(rig, log):
    with ThreadPoolExecutor() as pool:
        rig.boot(gate=300)
        answer = pool.submit(rig.stream, "abc", 400)
        eventually(lambda: (rig.view().latencies.longest_gap_s or 0) > 0.5)
        (key,) = rig.view().keys
        assert key.open_requests == 1 and 0 < key.recent.output_tokens <= 300
        rig.end()
        eventually(lambda: rig.view().held == 1)
        rig.boot()
        assert answer.result()[0] == counted(400)
    (line,), view = lines_of(log, 1), rig.view()
    assert (line["resumptions"], line["prompt_tokens"], line["output_tokens"]) == (1, 3, 400)
    assert line["duration_s"] > line["longest_gap_s"] > 0.5 and line["held_s"] > 0
    assert view.keys[0].total == KeyCounts(1, 3, 1, 400) and sum(view.first_tokens) == 1
    assert view.latencies.first_token_p95_s == pytest.approx(line["first_token_s"], abs=0.001)
    assert view.gaps_s > 0.5 and view.latencies.mean_gap_s == pytest.approx(view.gaps_s / sum(view.gaps))


def test_a_client_that_does_not_read_makes_no_gap_and_is_logged_when_it_hangs_up(rig, log):
    rig.boot()
    with rig.send(completion(max_tokens=100_000, stream=True, padding=100_000)):
        eventually(lambda: sum(rig.view().first_tokens))
        first_s = eventually(lambda: rig.view().latencies.longest_gap_s, every_s=1)
        with pytest.raises(AssertionError):
            eventually(lambda: rig.view().latencies.longest_gap_s > first_s + 1.5, timeout_s=2)
    (line,) = lines_of(log, 1)
    assert (line["status"], line["outcome"]) == (200, "hung_up") and 0 < line["output_tokens"] < 100_000


def test_the_errors_of_an_engine_that_lives_on_are_counted(rig, log):
    rig.boot()
    assert [rig.ask(f"/other?status={status}", "{}")[0] for status in (200, 400, 500)] == [200, 400, 500]
    assert rig.stream(fails_at=2)[2] is not None
    assert rig.view().engine_errors_total == {"4xx": 1, "5xx": 1, "event": 1}
    assert [line["outcome"] for line in lines_of(log, 4)] == ["served", *["engine_error"] * 3]


def test_the_log_can_be_moved_away_and_one_that_cannot_be_written_fails_no_request(rig, log):
    rig.boot()
    rig.complete()
    lines_of(log, 1)
    moved = log.rename(log.with_suffix(".old"))
    rig.complete()
    assert len(lines_of(log, 1)) == len(lines_of(moved, 1))
    rig.more["request_log"] = str(log / "under-a-file")
    eventually(lambda: "cannot write gateway.request_log" in rig.view().problem)
    assert rig.stream()[0] == counted(10)
