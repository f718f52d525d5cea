"""Streams through faults, restarts and changes of config, on a tiny chat model at TP2 on each real engine."""

import http.client
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import psutil
import pytest
import yaml

from tests.support import nans, older_builds, sglang_api, streams, traffic, whole_events
from tests.support.faulty_engine import make_certificate
from tests.support.serve import Served, eventually, named, prompt_of
from tidegate.workers.node import network
from tidegate.workers.runtimes.process import kill_all

pytestmark = pytest.mark.engine
FATAL_TOKEN = 511


@pytest.fixture(scope="module", params=["sglang", pytest.param("vllm", marks=pytest.mark.slow)])
def served(request, chat_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    config = streams.config(request.param, chat_llama, folder, parallel={"tp": 2}, drain_timeout_s=0.5)
    config["gateway"] = traffic.LOG
    with Served(folder, config) as served:
        prepare(served.ready(), request.param)
        yield served


def prepare(served, engine):
    served.engine, served.asked = engine, list(streams.requests(engine))
    plain = streams.undisturbed(served, served.asked[:1])[0].text
    served.asked[8] = served.asked[0] | {"stop": [plain[-40:-20]]}
    served.expected = streams.undisturbed(served, served.asked)


def assert_undisturbed(served, reads):
    for got, expected in zip(reads, served.expected, strict=True):
        assert got == expected
        assert got.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        assert len(got.ids) == 1


def gateway(served):
    return served.json("status")["gateway"]


def apply(served, *flags, **changes):
    (new := served.folder / "new.yaml").write_text(yaml.safe_dump(running_config(served) | changes))
    done = served.cli("apply", new, *flags)
    if done.returncode == 0 and not flags:
        new.rename(served.folder / "tidegate.yaml")
    return done


def running_config(served):
    return yaml.safe_load((served.folder / "tidegate.yaml").read_text())


def events_of(served, route, body):
    body = json.dumps({"model": served.model, "stream": True, "temperature": 0, **body}).encode()
    request = urllib.request.Request(f"http://{served.listen}{route}", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=400) as response:
        return [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]


def test_the_streams_are_of_every_kind(served):
    plain, scored, thinking, call, emoji = served.expected[:5]
    assert plain.finishes == ["length"] and plain.usage[1] == 120 and len(scored.logprobs) == 120
    assert thinking.reasoning and any(read.reasoning and read.text for read in served.expected)
    assert call.calls[0].startswith("note{") and len(emoji.text.encode()) == 96
    assert served.expected[8].finishes == ["stop"] and plain.text.startswith(served.expected[8].text)
    assert "resume" in served.json("status")["ranks"][0]["adapters"]


@pytest.mark.slow
def test_a_resumed_stream_of_every_route_has_every_field_as_an_undisturbed_one(served):
    assert whole_events.wrong_fields(served, whole_events.of_every_route(served.engine)) == {}


@pytest.mark.slow
def test_sglang_on_a_cpu_serves_every_request_parameter_and_route(served):
    if served.engine != "sglang":
        pytest.skip("these are SGLang's")
    generation = served.json("status")["generation"]
    assert sglang_api.failures(served) == [] and served.json("status")["generation"] == generation
    texts = [served.complete("the tide", 12, temperature=1, seed=seed)["choices"][0]["text"] for seed in (7, 7, 8)]
    assert texts[0] == texts[1] != texts[2]


def test_a_prefill_shows_while_it_runs_and_its_tokens_are_counted_and_logged(served):
    traffic.check_a_cold_and_a_cached_prompt(served, served.folder / "slow")


def test_each_client_reads_the_undisturbed_text_though_a_rank_is_killed(served):
    before = gateway(served)
    with streams.reading(served, served.asked) as reads:
        served.kill_rank()
    assert_undisturbed(served, reads)
    eventually(lambda: gateway(served)["resumed_requests"] == before["resumed_requests"] + 32)
    assert (gateway(served)["pid"], gateway(served)["failed_requests"]) == (before["pid"], 0)
    assert 'tidegate_gateway_resumed_total{deployment="' in served.scrape()


@pytest.mark.slow
def test_a_stream_of_each_kind_goes_on_from_its_first_and_last_events_and_from_some_between(served):
    assert streams.wrongly_resumed(served, served.asked[:9], served.expected) == {}


def test_each_client_reads_the_undisturbed_text_though_a_cached_block_gets_nan(served):
    nans.assert_hidden(served, served.asked[:8], [1, 0, 0], place="cache")


def test_a_long_run_an_empty_answer_and_a_shared_prompt_are_counted(served):
    def counts():
        names = ("repeating_answers", "empty_answers", "shared_prompts", "shared_prompts_hit")
        return [served.metric(f"tidegate_{name}_total")[0] for name in names]

    head, before = prompt_of(1100, seed=8), counts()
    served.complete([*head, 5], 130, logit_bias={"40": 100})
    eventually(lambda: counts()[0] == before[0] + 1, timeout_s=5)
    served.complete([*head, 6], 5, logit_bias={"1": 100}, ignore_eos=False)
    eventually(lambda: counts() == [count + 1 for count in before], timeout_s=5)


@pytest.mark.slow
def test_killing_the_controller_disturbs_no_stream(served):
    before = served.json("status")
    with streams.reading(served, served.asked) as reads:
        psutil.Process(before["controller_pid"]).kill()
    assert_undisturbed(served, reads)
    eventually(lambda: '"state": "ready"' in served.cli("status", "--json").stdout and gateway(served))
    assert served.json("status")["generation"] == before["generation"]
    assert gateway(served)["resumed_requests"] == before["gateway"]["resumed_requests"]


def test_apply_changes_live_what_it_can_and_refuses_before_it_touches_the_engine(served):
    generation = served.json("status")["generation"]
    assert "has this config already" in apply(served).stdout
    assert "stall_timeout_s: 120 -> 90 (live)" in apply(served, "--dry-run", stall_timeout_s=90).stdout
    done = apply(served, stall_timeout_s=90, drain_timeout_s=0.25)
    assert "stall_timeout_s: 120 -> 90" in done.stdout and done.stdout.endswith("Applied.\n")
    assert served.json("status")["drain_timeout_s"] == 0.25
    for changes, message in [
        ({"name": "other"}, "stop it and serve again"),
        ({"parallel": {"tp": 3}}, "parallel"),
        ({"placement": [{"address": "elsewhere"}]}, "elsewhere is not in the cluster"),
        ({"model": "./nowhere"}, "there is no folder"),
        ({"engine_args": "--no-such-flag", "adapters": []}, "--no-such-flag"),
    ]:
        done = apply(served, **changes)
        assert done.returncode == 2 and message in done.stderr, done.stderr
    assert (served.json("status")["state"], served.json("status")["generation"]) == ("ready", generation)


@pytest.mark.slow
def test_a_restart_is_a_pause_for_every_api_and_for_a_request_that_does_not_stream(served):
    messages = {"messages": served.asked[2]["messages"], "max_tokens": 120}
    others = {"/v1/messages": messages, "/v1/responses": {"input": "the tide", "max_output_tokens": 120}}

    if served.engine == "sglang":  # its environment for a CPU has no library for that one
        del others["/v1/responses"]
    count = 29 + len(others)

    def deltas(events):
        pieces = (event["delta"] for event in events if event["type"].endswith("delta"))
        return "".join(
            piece if isinstance(piece, str) else piece.get("thinking") or piece.get("text") or "" for piece in pieces
        )

    expected = {route: deltas(events_of(served, route, body)) for route, body in others.items()}
    whole = served.complete(served.asked[0]["prompt"], 120)["choices"][0]["text"]
    generation = served.json("status")["generation"]
    with ThreadPoolExecutor() as pool, streams.reading(served, served.asked[:28]) as reads:
        running = {route: pool.submit(events_of, served, route, body) for route, body in others.items()}
        unstreamed = pool.submit(served.complete, served.asked[0]["prompt"], 120)
        eventually(lambda: gateway(served)["running_requests"] == count)
        assert served.cli("restart", "--no-wait").returncode == 0
        eventually(lambda: gateway(served)["held_requests"] == count)
        late = pool.submit(streams.undisturbed, served, served.asked[28:])
    assert_undisturbed(served, reads + late.result())
    assert unstreamed.result()["choices"][0]["text"] == whole
    assert {route: deltas(run.result()) for route, run in running.items()} == expected and all(expected.values())
    ids = {event["response"]["id"] for run in running.values() for event in run.result() if "response" in event}
    assert len(ids) == ("/v1/responses" in others)
    assert served.json("status")["generation"] == generation + 1


@pytest.mark.slow
def test_an_apply_that_does_not_boot_goes_back_and_loses_no_stream(served):
    served.set("floor_bytes=512MiB")
    before = served.json("status")
    with ThreadPoolExecutor() as pool:
        changes = {"env": running_config(served)["env"] | {"FAULT_AT_BOOT": "1"}}
        changes["memory"] = running_config(served).get("memory", {}) | {"floor": "768MiB"}
        assert "takes a restart" in apply(served, "--dry-run", **changes).stdout
        with streams.reading(served, served.asked) as reads:
            applying = pool.submit(apply, served, **changes)
            eventually(lambda: gateway(served)["held_requests"] == 32)
    done = applying.result()
    assert done.returncode == 1 and "env.FAULT_AT_BOOT: not set -> 1" in done.stdout
    assert "the last one serves again" in done.stderr and "no weights today" in done.stderr
    assert_undisturbed(served, reads)
    after = served.json("status")
    assert "which is lifted" in done.stdout and after["knobs"]["floor_bytes"] == 512 << 20
    served.set("floor_bytes=auto")
    assert after["generation"] == before["generation"] + 2
    assert "has this config already" in apply(served).stdout


@pytest.mark.slow
def test_an_applied_layout_serves_the_same_streams_and_outlasts_the_controller(served):
    changes = {"parallel": {"tp": 1}, "placement": [{"address": "127.0.0.1"}]}
    if served.engine == "sglang":
        changes["engine_args"] = running_config(served)["engine_args"] + " --incremental-streaming-output"
    before = served.json("status")
    with ThreadPoolExecutor() as pool:
        assert apply(served, "--dry-run", **changes).returncode == 0
        with streams.reading(served, served.asked) as reads:
            applying = pool.submit(apply, served, **changes)
            eventually(lambda: (gateway(served) or {}).get("held_requests") == 32)
    assert applying.result().returncode == 0, applying.result().stderr
    assert_undisturbed(served, reads)
    after = served.json("status")
    assert len(after["ranks"]) == 1 and after["gateway"]["pid"] == before["gateway"]["pid"]
    psutil.Process(after["controller_pid"]).kill()
    eventually(lambda: f"took over generation {after['generation']}" in served.output)
    assert "has this config already" in apply(served).stdout


@pytest.mark.slow
def test_apply_turns_the_gateway_off_and_brings_it_back_at_another_address(served):
    assert apply(served, gateway={"enabled": False}).returncode == 0
    assert gateway(served) is None and streams.undisturbed(served, served.asked[:1]) == served.expected[:1]
    old, served.listen = served.listen, f"127.0.0.1:{network.free_port()}"
    assert apply(served, gateway={"enabled": True}, listen=served.listen).returncode == 0
    assert gateway(served)["pid"] and streams.undisturbed(served, served.asked[:1]) == served.expected[:1]
    assert not network.answers(f"http://{old}/health", errors_too=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ray::Worker", "raylet", "gcs_server"])
def test_no_stream_notices_the_end_of_a_process_of_ray(served, name):
    """The stream of `undisturbed` takes one of the engine's 32 slots, and all must run at once."""
    with served.undisturbed(), streams.reading(served, served.asked[:-1]) as reads:
        kill_all(named(served.processes(), name))
    assert reads == served.expected[:-1]


@pytest.mark.slow
def test_a_request_that_kills_the_engine_fails_with_the_reason_and_the_others_are_served(served):
    (fatal := served.folder / "fatal").write_text(str(FATAL_TOKEN))
    try:
        with ThreadPoolExecutor() as pool, streams.reading(served, served.asked[:8]) as reads:
            killer = pool.submit(streams.undisturbed, served, [{"prompt": [5, FATAL_TOKEN, 6], "max_tokens": 4}])
            with pytest.raises(openai.APIError, match=r"died \d times with this request.*the fatal token"):
                killer.result()
    finally:
        fatal.unlink()
    assert reads == served.expected[:8]


@pytest.mark.slow
def test_named_keys_and_tls_close_the_gateway_and_the_engine_and_a_key_is_revoked_with_no_restart(served):
    def status_of(route, headers, address=served.listen):
        is_gateway = address == served.listen
        link = (
            http.client.HTTPSConnection(address, context=trust) if is_gateway else http.client.HTTPConnection(address)
        )
        body = {"model": served.model, "messages": [{"role": "user", "content": "the tide"}], "max_tokens": 2}
        with closing(link):
            link.request("POST", route, json.dumps(body), {"Content-Type": "application/json", **headers})
            return link.getresponse().status

    trust, laptop = make_certificate(served.folder), {"Authorization": "Bearer sk-laptop"}
    (keys := served.folder / "keys.yaml").write_text("tests: none\nlaptop: sk-laptop\n")  # the other tests' key
    closed = {"api_keys_file": "keys.yaml"}
    done = apply(served, gateway=closed | {"tls": {"cert_file": "cert.pem", "key_file": "key.pem"}})
    assert done.returncode == 0, done.stderr
    try:
        status = served.json("status")
        assert status["endpoint"] == f"https://{served.listen}"
        assert status_of("/v1/chat/completions", laptop) == status_of("/v1/messages", {"x-api-key": "sk-laptop"}) == 200
        for route in ("/v1/chat/completions", "/invocations"):
            assert status_of(route, {}) == status_of(route, {}, streams.engine_address(served)) == 401
        keys.write_text("tests: none\n")
        eventually(lambda: status_of("/v1/chat/completions", laptop) == 401)
    finally:
        assert apply(served, gateway=closed).returncode == 0
    after = served.json("status")
    assert (after["endpoint"], after["generation"]) == (f"http://{served.listen}", status["generation"])
    eventually(lambda: network.answers(f"http://{served.listen}/health"))
    assert streams.undisturbed(served, served.asked[:1]) == served.expected[:1]
    assert "sk-laptop" not in served.output


def test_stop_lets_a_stream_finish_refuses_new_ones_and_leaves_no_process_and_no_prompt(served):
    """Ends the shared deployment, so it stays last of its tests."""
    assert apply(served, drain_timeout_s=120).returncode == 0
    with ThreadPoolExecutor() as pool, streams.reading(served, served.asked[:1]) as reads:
        stopping = pool.submit(served.cli, "stop")
        eventually(lambda: "finishing the running requests; Ctrl-C" in served.output)
        with pytest.raises(openai.APIStatusError, match="is stopping") as refused:
            eventually(lambda: not streams.undisturbed(served, [{"prompt": "late", "max_tokens": 1}]))
        assert refused.value.status_code == 503 and refused.value.response.headers["Retry-After"]
    assert reads == served.expected[:1] and stopping.result().returncode == 0
    assert served.processes() == []
    written = [path for path in served.folder.rglob("*") if path.is_file()]
    assert len(written) > 4 and not [path for path in written if b"says tide" in path.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("build", ["sglang-0.5.20", "vllm-0.30.0"])
def test_older_builds_resume_too(build, chat_llama, tmp_path):
    older = older_builds.config(build)
    config = streams.config(older.pop("engine"), chat_llama, tmp_path, **older)
    with Served(tmp_path, config | {"memory": {"floor": "1GiB", "limit": "4GiB", "probe": False}}) as served:
        prepare(served.ready(), config["engine"])
        penalised = served.asked[6]
        if served.engine == "sglang":  # this build would forget the penalties
            del served.asked[6::8], served.expected[6::8]
        with (
            ThreadPoolExecutor() as pool,
            streams.reading(served, served.asked) as reads,
            streams.client(served) as client,
        ):
            other = (
                pool.submit(streams.read, client, served.model, penalised, so_far := streams.Read())
                if served.engine == "sglang"
                else None
            )
            eventually(lambda: other is None or so_far.events)
            served.kill_rank()
            assert other is None or "cannot be resumed" in str(other.exception())
        assert_undisturbed(served, reads)
