"""`check` on a machine that has neither the runtime nor the image."""

import json

import pytest

from tests.unit.conftest import LLAMA
from tidegate.controller.config import models
from tidegate.controller.config.engine_parser import parse_engine_args
from tidegate.controller.config.resolved import examine
from tidegate.controller.config.source import Source
from tidegate.controller.errors import Refusal


@pytest.fixture
def examined(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def examined(model, *args, **more):
        config = {"model": model, "container": {"image": "engine:1", "args": args}, **more}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return examine(Source(str(tmp_path / "config.json")))

    return examined


@pytest.mark.parametrize(
    ("model", "args", "source"),
    [
        ("/m", ["-v", "./model:/m:ro"], "/m"),
        ("/data/model/", ["-v", "/absent:/data/model/sub", "--mount", "type=bind,src=.,dst=/data"], "/data/model"),
        ("/data/inner", ["-v", "/absent:/data", "--volume={folder}:/data/inner"], "/data/inner"),
        ("./model", ["-v", ".:/work", "-w", "/work"], "/work/model"),
        ("./model", [], "{folder}"),
    ],
)
def test_a_model_is_found_through_the_mounts(model, args, source, examined, model_folder):
    located = examined(model, *(word.format(folder=model_folder) for word in args)).model
    assert (located.source, located.shape.heads) == (source.format(folder=model_folder), 32)


def test_a_hub_model_is_found_in_a_mounted_cache_and_left_for_the_engine_to_download(examined, tmp_path):
    repository = tmp_path / "hf/hub/models--some--model"
    for path, text in {"refs/main": "abc", "snapshots/abc/config.json": json.dumps(LLAMA)}.items():
        (repository / path).parent.mkdir(parents=True)
        (repository / path).write_text(text)
    located = examined("some/model", "-v", "./hf:/root/.cache/huggingface").model
    assert located.shape.heads == 32 and models.fetch(located, []) == "some/model"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "cannot look inside the image: .* no docker or podman"),
        (["-v", "./absent:/m"], "absent/config.json, which"),
    ],
)
def test_a_model_that_is_nowhere_in_reach(args, message, examined):
    with pytest.raises(Refusal, match=message):
        examined("/m", *args)


def test_args_are_judged_and_an_absent_runtime_is_only_noted(examined, model_folder):
    assert "--network=none cannot work" in examined("model", "--network=none").problems[0]
    resolved = examined("model", "--name=mine", "-e", "HF_TOKEN=hunter2")
    parsed = parse_engine_args(resolved)
    assert not parsed.problems and "--name is left out" in parsed.notes[0] and "no docker or podman" in parsed.notes[1]
    assert "hunter2" not in resolved.launch_secrets.scrub(str(resolved.launch_settings()))
