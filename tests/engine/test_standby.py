"""The standby, on each real engine with two workers. One deployment of each serves all tests here."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from tests.support import disk, faults, kept, standby, streams, weights
from tests.support.kept import ServedWithKeptCache
from tests.support.serve import eventually, prompt_of
from tests.support.standby import news

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.timeout(1800)]  # a test may take five boots
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
ASKED = [{"prompt": "the tide", "max_tokens": 60, "temperature": 0, "extra_body": {"ignore_eos": True}}]
TAKEOVER = ["ending", "adoption"]


@pytest.fixture(scope="module", params=["sglang", "vllm"])
def served(request, chat_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "chat.jinja").write_text(TEMPLATE)
    layout = {"tp": 2, "nodes": 2}
    config = kept.config(request.param, chat_llama, folder, "--chat-template=chat.jinja", standby=True, parallel=layout)
    config["memory"]["keep_weights"] = True  # vLLM cannot on a CPU, so its standby has weights of its own
    with ServedWithKeptCache(folder, config) as served:
        yield served.ready()
        inodes = {file.stat().st_ino for file in served.held_files()}
        assert served.cli("stop").returncode == 0
        served.process.wait(60)
        assert served.processes() == [] and kept.holders_of(inodes) == []


def rank_pids(served):
    return {rank["pid"] for rank in served.json("status")["ranks"]}


def apply(served, **changes):
    config = yaml.safe_load((served.folder / "tidegate.yaml").read_text())
    (served.folder / "changed.yaml").write_text(yaml.safe_dump(config | changes))
    done = served.cli("apply", str(served.folder / "changed.yaml"))
    assert done.returncode == 0, done.stderr


def test_after_a_kill_the_booted_processes_serve_at_once_with_the_cache_and_the_stream_goes_on(served):
    prompt, expected = prompt_of(600, "kept"), streams.undisturbed(served, ASKED)
    hit, waiting, old_ranks = served.ordinary_hit(prompt), standby.await_ready(served), rank_pids(served)
    generation = served.json("status")["generation"]
    with ThreadPoolExecutor() as pool, faults.injected(served, slow=""):
        reads = pool.submit(streams.undisturbed, served, ASKED)
        eventually(lambda: (served.json("status")["activity"] or {}).get("decoding_requests"))
        served.kill_rank()
        assert reads.result() == expected
    print(*news(served), *news(served, "restart"), sep="\n")
    assert served.json("status")["generation"] == generation + 1
    assert rank_pids(served) <= waiting - old_ranks
    assert list(standby.phases_s(served)) == TAKEOVER and served.answer(prompt) == hit
    assert f"generation {generation + 1} starts" in served.cli("logs", "--lines", "1000").stdout


def test_a_second_kill_in_a_prefill_and_among_resizes_is_taken_over_too_by_ranks_that_have_slept(served):
    live = {process.pid for pid in rank_pids(served) for process in streams.engine_of(pid)}
    newest = max(map(psutil.Process.create_time, map(psutil.Process, live)))
    parked = [psutil.Process(pid) for pid in standby.await_ready(served) - live if psutil.pid_exists(pid)]
    parked = [process for process in parked if process.create_time() > newest]
    time.sleep(2)  # vLLM's processes spin for a second before they sleep
    before_s = sum(sum(process.cpu_times()[:2]) for process in parked)
    time.sleep(3)
    assert len(parked) > 2 and sum(sum(process.cpu_times()[:2]) for process in parked) - before_s < 1

    sound, cut, has_died = prompt_of(600, "sound"), prompt_of(1300, "cut"), threading.Event()
    hit, sizes = served.ordinary_hit(sound), served.json("status")["kv_cache"]
    time.sleep(1)
    kept_tokens = served.kept()["tokens"]

    def resize():
        while not has_died.is_set():
            for tokens in (sizes["boot_tokens"], 2 * sizes["min_tokens"]):
                served.cli("set", f"kv_tokens={tokens}")

    with ThreadPoolExecutor() as pool, served.restarted(), faults.injected(served, slow="2"):
        resumed = pool.submit(served.answer, cut)
        eventually(lambda: served.kept()["tokens"] >= kept_tokens + 256)
        pool.submit(resize)
        time.sleep(1.5)
        served.kill_rank()
        has_died.set()
    assert list(standby.phases_s(served)) == TAKEOVER and resumed.result().cached_tokens >= 256
    assert resumed.result().logprobs["tokens"] == served.answer(cut, cache_salt="computed").logprobs["tokens"]
    assert served.answer(sound) == hit
    served.set(f"kv_tokens={sizes['boot_tokens']}")


def test_a_kill_in_the_midst_of_a_takeover_changes_no_text(served):
    expected, waiting = streams.undisturbed(served, ASKED), standby.await_ready(served)
    commands = {psutil.Process(pid).name() for pid in rank_pids(served)}
    others = map(psutil.Process, filter(psutil.pid_exists, waiting - rank_pids(served)))
    successor = next(process for process in others if process.name() in commands)
    successor.suspend()  # so that it is woken, and never maps the cache
    with served.restarted(), streams.reading(served, ASKED) as reads:
        served.kill_rank()
        eventually(lambda: news(served)[-1] == "the standby takes over")
        successor.kill()
    assert reads == expected and "weights" in standby.phases_s(served)


def test_a_restart_uses_it_unless_a_file_of_the_launch_has_changed_or_it_is_cold(served):
    for change, flags, reason in (
        (lambda: None, [], None),
        (lambda: (served.folder / "chat.jinja").write_text(f"{TEMPLATE}."), [], "a file that engine_args names"),
        (lambda: None, ["--cold"], "is to keep less"),
    ):
        waiting, told = standby.await_ready(served), len(news(served))
        change()
        assert served.cli("restart", *flags).returncode == 0
        assert (rank_pids(served) <= waiting) == (list(standby.phases_s(served)) == TAKEOVER) == (reason is None)
        assert (reason or "the standby takes over") in news(served)[told]


def test_the_processes_of_a_new_config_do_their_imports_while_the_old_one_serves(served):
    standby.await_ready(served)
    told = len(news(served))
    apply(served, max_context_tokens=2000)
    started, waits, used = news(served)[told : told + 3]
    assert "starts as the standby" in started and "a budget of its own" in waits and used == "the standby takes over"
    assert served.json("status")["context_tokens"] == 2000 and standby.phases_s(served)["imports"] < 3
    (served.folder / "changed.yaml").replace(served.folder / "tidegate.yaml")


@pytest.mark.parametrize("has_standby", [True, False], ids=["as the standby", "with none"])
def test_a_new_chat_template_and_model_name_keep_the_weights_and_the_cache(served, has_standby):
    def chat_tokens():
        body = {"model": name, "messages": [{"role": "user", "content": "tide"}], "max_tokens": 1}
        return served.request("/v1/chat/completions", body)["usage"]["prompt_tokens"]

    config = yaml.safe_load((served.folder / "tidegate.yaml").read_text())
    prompt, name = prompt_of(600, f"applied {has_standby}"), config["model"]
    hit, old_tokens = served.ordinary_hit(prompt), chat_tokens()
    standby.await_ready(served)
    (served.folder / "longer.jinja").write_text(TEMPLATE * 3)
    flags = [flag.replace("chat.jinja", "longer.jinja") for flag in config["engine_args"]]
    told = len(news(served, "weights"))
    apply(served, engine_args=[*flags, "--served-model-name", name := "renamed"], standby=has_standby)
    assert (list(standby.phases_s(served)) == TAKEOVER) == has_standby
    assert chat_tokens() > old_tokens and served.request("/v1/models")["data"][0]["id"] == name
    assert not any("anew" in message for message in news(served, "weights")[told:])
    apply(served)
    assert served.answer(prompt) == hit


def test_it_outlives_the_controller_and_is_replaced_when_it_dies(served):
    waiting = standby.await_ready(served)
    with served.undisturbed() as before:
        psutil.Process(before["controller_pid"]).kill()
    standby.await_ready(served)
    newest = max(map(psutil.Process, filter(psutil.pid_exists, waiting)), key=psutil.Process.create_time)
    with served.undisturbed():
        launchers = [process for process in newest.parents() if process.ppid() == served.process.pid]
        (launchers[0] if launchers else newest).kill()
        eventually(lambda: "it has ended" in news(served)[-1])
        standby.await_ready(served)
    served.crash()
    assert list(standby.phases_s(served)) == TAKEOVER


def test_it_goes_under_pressure_and_by_a_live_change(served):
    count = len(standby.await_ready(served))
    floor_bytes = int(min(served.metric("tidegate_memory_available_bytes").values()))
    served.set(f"floor_bytes={floor_bytes + (512 << 20)}")
    eventually(lambda: "memory has run short" in news(served)[-1])
    eventually(lambda: len(served.processes()) < count - 2)
    served.set("floor_bytes=auto")
    standby.await_ready(served)
    generation = served.json("status")["generation"]
    apply(served, standby=False)
    eventually(lambda: len(served.processes()) < count - 2)
    time.sleep(1)
    assert "none: `standby` is false" in served.cli("status").stdout
    apply(served)
    assert served.json("status")["generation"] == generation


def test_each_replica_has_one_which_makes_a_new_cache_where_none_is_kept_and_then_opens_the_disk(tiny_llama, tmp_path):
    def status_of(replica):
        return json.loads(served.cli("status", "--json", "--replica", replica).stdout or "{}")

    with disk.ServedWithDisk(tmp_path, disk.config(tiny_llama, tmp_path, standby=True, replicas=2)) as served:
        served.ready()
        prompt = prompt_of(600, "on disk")
        for replica in "01":
            eventually(lambda replica=replica: (status_of(replica).get("standby") or {}).get("ready"), 600, every_s=2)
        expected = [served.answer(prompt) for _ in range(2)][-1]
        served.await_writes()
        for pid in [status_of(replica)["ranks"][0]["pid"] for replica in "01"]:
            psutil.Process(pid).kill()
        for replica in "01":
            eventually(lambda replica=replica: status_of(replica)["generation"] == 2)
            eventually(lambda replica=replica: status_of(replica)["state"] == "ready")
            assert [phase["name"] for phase in status_of(replica)["boot_phases"]] == TAKEOVER
        with ThreadPoolExecutor() as pool:  # which keeps both busy
            answers = list(pool.map(served.answer, [prompt, *(prompt_of(600, seed) for seed in range(3))]))
        assert answers[0].logprobs["tokens"] == expected.logprobs["tokens"]
        logs = (served.cli("logs", "--lines", "1000", "--replica", replica).stdout for replica in "01")
        assert any(re.search(r"[1-9]\d* blocks are there", log) for log in logs)


@pytest.mark.parametrize("ending", ["stop", "the agent is killed"])
def test_one_that_still_boots_takes_over_and_at_the_end_no_memory_stays_held(ending, tiny_llama, tmp_path):
    config = kept.config("sglang", tiny_llama, tmp_path, standby=True)
    config["memory"]["keep_weights"] = True
    with ServedWithKeptCache(tmp_path, config) as served:
        prompt = prompt_of(600, "kept")
        hit = served.ready().ordinary_hit(prompt)
        held = {name: {file.stat().st_ino for file in served.held_files(name)} for name in (kept.MEMFD, weights.MEMFD)}

        def has_mapped_the_weights():
            return len(kept.holders_of(held[weights.MEMFD], weights.MEMFD)) == 3  # with the agent and the rank

        eventually(has_mapped_the_weights, 240, every_s=0.1)
        served.crash()
        assert list(standby.phases_s(served)) == ["ending", "standby", "adoption"] and served.answer(prompt) == hit

        standby.await_ready(served)
        assert has_mapped_the_weights() and kept.holders_of(held[kept.MEMFD])
        if ending == "stop":
            assert served.cli("stop").returncode == 0
        else:
            served.process.kill()
        served.process.wait(60)
        eventually(lambda: not any(kept.holders_of(inodes, name) for name, inodes in held.items()), 30)
        eventually(lambda: served.processes() == [], 30)
