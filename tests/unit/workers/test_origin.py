"""A worker keeps its weights only while they are known to be the same. Two lines stand in for SGLang."""

import contextlib
import dataclasses
import json
import os
import sys
import time
import venv
from pathlib import Path

import huggingface_hub
import pytest

from tests.support import hub as fake_hub
from tests.support.hub import NAME, add_snapshot
from tests.support.samples import launch_spec
from tidegate.adapters.protocol.holding import Shelf
from tidegate.adapters.protocol.weights import KeepWeights, WeightsLabel, weights_shelf
from tidegate.workers.agent.worker import Worker
from tidegate.workers.engines.looking import other_models


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def site(tmp_path):
    """That of an interpreter of its own, which has the build."""
    venv.create(tmp_path / "venv", symlinks=True)
    site = tmp_path / f"venv/lib/python3.{sys.version_info.minor}/site-packages"
    write(site / "sglang/__init__.py", "")
    write(site / "sglang/launch_server.py", "import time; time.sleep(600)")
    return site


@contextlib.contextmanager
def holding(folder, **changes):
    """Yields a function that tells why a restart would load the weights anew."""
    places = {"python": str(folder / "venv/bin/python"), "log_path": str(folder / "log"), "folder": str(folder)}
    spec, worker = launch_spec(**places, weights=KeepWeights(""), **changes), Worker()
    try:
        facts = worker.inspect(spec)
        assert not facts.problems
        worker.start(facts.fill_in(spec))
        shelf = Shelf(worker._launch.holder_path, weights_shelf(0))

        def why():
            if not shelf.label():  # the load ends with the first question
                shelf.set_label(dataclasses.asdict(WeightsLabel(1, time.time_ns())))
            now = worker.inspect(spec)
            assert now.has_weights
            return now.reason_to_reload

        yield why
    finally:
        worker.close()


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        ("model/model.safetensors", "a file of {folder}/model"),
        ("draft/experts/1.safetensors", "a file of draft"),
        ("{site}/sglang/layers/fp8.py", "the engine's build"),
        ("patches/patch.py", "the engine's build"),
        ("project/kernels/repack.so", "the engine's build"),
    ],
)
def test_a_file_that_changes_under_its_name_size_and_time(changed, reason, site, model_folder, tmp_path):
    write(path := tmp_path / changed.format(site=site), "old")
    editable = {"url": (tmp_path / "project").as_uri(), "dir_info": {"editable": True}}
    write(site / "kernels-1.dist-info/direct_url.json", json.dumps(editable))
    write(model_folder / "model.safetensors", "old")
    draft = ("--speculative-config", '{"model": "draft"}', "--log-dir", "logs")
    with holding(
        tmp_path, model=str(model_folder), engine_args=draft, env={"PYTHONPATH": f"{tmp_path}/patches"}
    ) as why:
        for unrelated in ("logs/run.json", "patches/notes.txt", "patches/__pycache__/patch.pyc", "model/.cache/a.bin"):
            write(tmp_path / unrelated, "new")
        assert why() == ""
        before = path.stat()
        path.write_text("new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert why() == f"{reason.format(folder=tmp_path)} has changed"


@pytest.fixture
def hub_env(site, tmp_path):
    write(site / "libraries.pth", str(Path(huggingface_hub.__file__).parents[1]))
    return {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "127.0.0.1"}


def test_a_hub_model_is_kept_after_its_first_download_until_the_hub_has_another_revision(hub_env, tmp_path):
    with fake_hub.serving() as hub:
        env = hub_env | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        with holding(tmp_path, model=NAME, env=env) as why:
            snapshot = add_snapshot(tmp_path / "cache")
            assert why() == ""
            (snapshot / "config.json").write_text("{}")
            assert why() == "a file in the hub's cache has changed"
            hub.commit = "b" * 40
            assert why() == f"the revision of {NAME} has changed"


@pytest.mark.parametrize("name", ["some/draft", "ownerless"])
def test_offline_the_cache_tells_the_revision_also_of_a_draft_model(hub_env, tmp_path, name):
    add_snapshot(tmp_path / "cache")
    add_snapshot(tmp_path / "cache", name=name, branch="v2")
    draft = (f"--speculative-config.model={name}", "--speculative-config.revision=v2")
    with holding(tmp_path, model=NAME, engine_args=draft, env=hub_env | {"HF_HUB_OFFLINE": "1"}) as why:
        assert why() == ""
        add_snapshot(tmp_path / "cache", "b" * 40, name, "v2")
        assert why() == f"the revision of {name} has changed"


def test_weights_that_cannot_be_known_are_loaded_anew(site, model_folder, tmp_path):
    write(model_folder / "model.safetensors", "weights")
    with holding(tmp_path, model=str(model_folder), engine_args=("--model-weights=s3://bucket/model",)) as why:
        assert why() == "s3://bucket/model comes from a store that Tidegate cannot ask"


@pytest.mark.parametrize(
    ("arguments", "models"),
    [
        (["--speculative_config", '{"model": "a/b", "revision": "v2"}', "--revision", "v1"], [("a/b", "v2")]),
        (["--speculative-draft-model-path=/d", "--speculative-draft-model-revision", "v2"], [("/d", "v2")]),
        (["--hf-config-path", "/c", "--served-model-name", "a/b", "--download-dir", "/cache"], [("/c", None)]),
    ],
)
def test_the_flags_that_name_more_weights(arguments, models):
    assert other_models(arguments) == models


def test_a_package_that_puts_itself_first_on_the_path_changes_nothing(site, model_folder, tmp_path):
    """NVIDIA's CUTLASS does, in every CUDA install."""
    write(site / "first.pth", f"import sys; sys.path.insert(0, {str(tmp_path / 'first')!r})\n")
    write(model_folder / "model.safetensors", "old")
    with holding(tmp_path, model=str(model_folder)) as why:
        assert why() == ""
