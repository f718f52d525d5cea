"""Real SGLang in a real Podman container, from an image that has a hook and a model of its own."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

from tests.support import vllm_builds
from tests.support.containers import OWN_HOOK, Podman
from tests.support.models import greedy_by_transformers
from tests.support.serve import BOOT_TIMEOUT_S, Served, eventually, prompt_of, run_tidegate
from tests.support.weights import ServedWithKeptWeights

pytestmark = pytest.mark.engine

GIB = 1 << 30
SECRET = "hf_only_the_engine_may_see_this"


@pytest.fixture(scope="module")
def podman():
    with Podman() as runtime:
        yield runtime


@pytest.fixture(scope="module")
def image(podman, tiny_llama):
    files = {f"/baked/{path.name}": path.read_bytes() for path in Path(tiny_llama).iterdir()}
    files["/opt/patches/sitecustomize.py"] = OWN_HOOK
    return podman.make_image("localhost/fork:1", files, {"PYTHONPATH": "/opt/patches"})


@pytest.fixture
def on_path(podman, monkeypatch):
    monkeypatch.setenv("PATH", podman.path)


@pytest.mark.slow
def test_an_image_serves_under_its_cgroups_limit_with_its_own_hook_off(on_path, podman, image, tiny_llama, tmp_path):
    config = {
        "model": "/models/tiny",
        "container": {"image": image, "args": ["-itd", "--memory=5g", "-v", f"{tiny_llama}:/models/tiny:ro"]},
        "env": {"DSV41_PREFILL_EMPTY_CACHE_TOKENS": 0, "HF_TOKEN": SECRET},
        "memory": {"probe": False, "kv": "4096 tokens"},
    }
    with Served(tmp_path, config) as served:
        assert len(served.ready().greedy(prompt_of(40, 1), 4)) == 4
        log = served.cli("logs", "--lines", "10000").stdout
        assert "the image's hook is off" in log and "hook is on" not in log
        assert 0 < served.metric("tidegate_memory_available_bytes")[0] < 5 * GIB
        (rank,) = served.json("status")["ranks"]
        assert psutil.Process(rank["pid"]).name().startswith("sglang::sched")
        (name,) = podman.containers()
        assert SECRET not in podman("inspect", name) + str([p.info for p in psutil.process_iter(["cmdline"])])
        assert served.cli("stop").returncode == served.process.wait(60) == 0
        assert podman.containers() == served.processes() == []


@pytest.mark.slow
@pytest.mark.timeout(1200)  # two boots
def test_two_containers_serve_a_model_that_their_setup_adds_and_one_that_is_killed_is_replaced(
    on_path, podman, image, tiny_llama, sglang_python, tmp_path
):
    prompt = prompt_of(300, 2)
    expected = greedy_by_transformers(sglang_python, tiny_llama, prompt, 8)
    setup = ["cp -r /baked /made", "echo 'print(\"the mod is on\", flush=True)' >> /opt/patches/sitecustomize.py"]
    config = {"model": "/made", "container": {"image": image, "setup": setup}, "parallel": {"tp": 2, "nodes": 2}}
    with Served(
        tmp_path, config | {"memory": {"limit": "3GiB", "floor": "512MiB"}, "max_context_tokens": 1024}
    ) as served:
        assert served.ready().greedy(prompt, 8) == expected
        first = podman.containers()
        podman("kill", first[0])
        eventually(
            lambda: (now := served.json("status"))["generation"] == 2 and "ready" in now["state"].lower(),
            BOOT_TIMEOUT_S,
            2,
        )
        assert served.greedy(prompt, 8) == expected
        assert "the mod is on" in served.cli("logs", "--lines", "10000").stdout
        assert len(first) == len(second := podman.containers()) == 2 and not set(first) & set(second)
    assert podman.containers() == []


@pytest.mark.slow
@pytest.mark.timeout(1200)  # two boots
def test_the_weights_outlast_their_container(on_path, podman, image, tmp_path):
    memory = {"probe": False, "kv": "4096 tokens", "keep_weights": True}
    with ServedWithKeptWeights(
        tmp_path, {"model": "/baked", "container": {"image": image}, "memory": memory}
    ) as served:
        expected = served.ready().complete(prompt_of(40, 1), 4, logprobs=5)["choices"]
        with served.restarted():
            podman("kill", *podman.containers())
        assert served.weights()["adopted"]
        assert served.complete(prompt_of(40, 1), 4, logprobs=5, cache_salt="new")["choices"] == expected


@pytest.mark.slow
def test_a_standby_is_a_second_container_which_takes_over_and_ends_with_the_rest(on_path, podman, image, tmp_path):
    config = {"model": "/made", "container": {"image": image, "setup": ["cp -r /baked /made"]}, "standby": True}
    with Served(tmp_path, config | {"memory": {"probe": False, "kv": "4096 tokens"}}) as served:
        expected, (first,) = served.ready().greedy(prompt_of(40, 1), 4), podman.containers()
        eventually(lambda: (served.json("status")["standby"] or {}).get("ready"), BOOT_TIMEOUT_S, 1)
        (second,) = set(podman.containers()) - {first}
        podman("kill", first)
        assert served.greedy(prompt_of(40, 1), 4) == expected
        assert "the standby takes over" in served.output and second in podman.containers()
        eventually(lambda: len(podman.containers()) == 2)
    assert podman.containers() == []


@pytest.mark.slow
def test_vllm_serves_a_folder_of_the_host_as_another_user_and_takes_knobs(
    on_path, podman, tiny_llama, sglang_python, tmp_path
):
    prompt, python = prompt_of(40, 3), Path(vllm_builds.cpu_python())
    passwd = {"etc/passwd": b"engine:x:4321:4321::/tmp:/bin/sh\n"}
    shutil.copytree(tiny_llama, model := tmp_path / "model", copy_function=shutil.copyfile)
    model.chmod(0o755)
    config = {
        "engine": "vllm",
        "model": str(model),
        "python": str(python),
        "container": {
            "image": podman.make_image("localhost/vllm:1", passwd),
            "args": ["--user=4321", "-v", f"{python.parents[1]}:{python.parents[1]}:ro"],
        },
        "memory": {"probe": False, "floor": "1GiB", "kv": "4096 tokens"},
    }
    with Served(tmp_path, config) as served:
        assert served.ready().greedy(prompt, 4) == greedy_by_transformers(sglang_python, tiny_llama, prompt, 4)
        served.set("chunk_tokens=512")
        (rank,) = served.json("status")["ranks"]
        assert rank["knobs"]["chunk_tokens"] == 512 and psutil.Process(rank["pid"]).uids().real == 4321
    assert podman.containers() == []


@pytest.mark.slow
def test_a_stop_during_the_preflights_setup_leaves_nothing_behind(on_path, podman, image, tiny_llama, tmp_path):
    container = {"image": image, "args": ["-v", f"{tmp_path}:/out"], "setup": "touch /out/started; sleep 600"}
    with Served(tmp_path, {"model": str(tiny_llama), "container": container}) as served:
        eventually((tmp_path / "started").exists, BOOT_TIMEOUT_S)
        (name,) = podman.containers()
        scratch = Path(json.loads(podman("inspect", name))[0]["Args"][-1]).parents[1]
        assert served.cli("stop").returncode == served.process.wait(60) == 0
        eventually(lambda: not (podman.containers() or served.processes() or scratch.exists()))


def test_doctor_looks_inside_an_image(on_path, podman, image):
    done = run_tidegate("doctor", "--image", image, "--json")
    (result,) = json.loads(done.stdout)["engines"]
    assert done.returncode == 0 and (result["engine"], result["python"]) == ("sglang", f"{podman.engine_bin}/python3")
    assert podman.containers() == []


@pytest.mark.slow
def test_check_asks_the_parser_in_the_image(on_path, image, tmp_path):
    config = {"model": "/baked", "container": {"image": image}, "engine_args": ["--no-such-flag"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = run_tidegate("check", tmp_path / "config.json")
    assert done.returncode == 2 and "unrecognized arguments: --no-such-flag" in done.stderr
