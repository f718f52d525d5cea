"""A config's variables for the hub hold when Tidegate looks for the model and downloads it."""

from pathlib import Path

import pytest

from tests.support import hub as fake_hub
from tests.support.containers import Podman
from tests.support.hub import NAME, add_snapshot
from tidegate.controller.config import models
from tidegate.controller.config.loading import parse_config
from tidegate.controller.errors import Refusal


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """This process has a cache of its own, and is online."""
    with fake_hub.serving() as server:
        for name in ("HF_HUB_OFFLINE", "HF_HOME", "HF_HUB_CACHE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"HF_ENDPOINT": server.url, "HOME": tmp_path, "NO_PROXY": "127.0.0.1"}.items():
            monkeypatch.setenv(name, str(value))
        yield server


def model_of(folder, **config):
    return models.model_of(parse_config({"model": NAME, **config}), folder)


@pytest.fixture
def shell_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "shell"))
    return tmp_path / "shell/huggingface/hub"


@pytest.mark.parametrize(
    ("config", "cache"),
    [
        ({"env": {"HF_HOME": "stated", "HF_HUB_OFFLINE": 1}}, "stated/hub"),
        ({"env": {"HUGGINGFACE_HUB_CACHE": "stated", "TRANSFORMERS_OFFLINE": 1}}, "stated"),
        ({"placement": [{"env": {"XDG_CACHE_HOME": "stated", "HF_HUB_OFFLINE": "true"}}]}, "stated/huggingface/hub"),
    ],
)
def test_an_offline_config_is_served_from_its_own_cache_with_no_request(config, cache, hub, shell_cache, tmp_path):
    add_snapshot(shell_cache)
    with pytest.raises(Refusal, match=f"HF_HUB_OFFLINE is set, and {NAME} is not in {cache}"):
        model_of(tmp_path, **config)
    snapshot = add_snapshot(tmp_path / cache)
    assert models.fetch(model_of(tmp_path, **config), []) == str(snapshot) and hub.requests == []


def test_a_download_takes_the_configs_endpoint_token_and_cache(hub, shell_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with fake_hub.serving() as mirror:
        env = {"HF_ENDPOINT": mirror.url, "HUGGING_FACE_HUB_TOKEN": "hf_made_up", "HF_HUB_OFFLINE": 0}
        model = model_of(tmp_path, env=env | {"HF_HUB_CACHE": str(tmp_path / "stated")})
        folder = Path(models.fetch(model, []))
    assert folder.is_relative_to(tmp_path / "stated") and (folder / "model.safetensors").read_bytes() == b"weights"
    assert "Bearer hf_made_up" in mirror.requests and hub.requests == [] and not shell_cache.exists()


def test_the_download_folder_is_searched_and_left_to_the_engine(hub, shell_cache, tmp_path):
    add_snapshot(tmp_path / "downloads", branch="v2")
    arguments = ["--download-dir", "downloads", "--revision=v2"]
    assert models.fetch(model_of(tmp_path, engine_args=arguments), arguments) == NAME and hub.requests == []


def test_a_containers_variables_hold_on_a_machine_without_its_image(hub, shell_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "hub.env").write_text("HF_HUB_OFFLINE=1\n")
    with pytest.raises(Refusal, match="HF_HUB_OFFLINE is set"):
        model_of(tmp_path, container={"image": "engine:1", "args": "--env-file hub.env"})
    add_snapshot(tmp_path / "data/deep/hf/hub")
    assert model_of(tmp_path, container={"image": "e:1", "args": "-v ./data:/d -e HF_HOME=/d/deep/hf"}).contained
    assert hub.requests == []
    assert model_of(tmp_path, container={"image": "engine:1"}).shape.heads == 32
    assert hub.requests and not shell_cache.exists()


@pytest.mark.engine  # Podman comes with `make test-setup`
def test_an_images_own_cache_and_variables_hold(hub, tmp_path, monkeypatch):
    add_snapshot(baked := tmp_path / "baked")
    files = {f"/hf/hub/{path.relative_to(baked)}": path.read_bytes() for path in baked.rglob("*") if path.is_file()}
    monkeypatch.undo()  # the engine's environment is in the real home
    with Podman() as podman:
        for name, value in {"PATH": podman.path, "XDG_CACHE_HOME": tmp_path, "HF_HOME": tmp_path / "hf"}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        container = {"image": podman.make_image("localhost/hub:1", files, {"HF_HOME": "/hf", "HF_HUB_OFFLINE": "1"})}
        assert model_of(tmp_path, container=container).shape.heads == 32
        with pytest.raises(Refusal, match="HF_HUB_OFFLINE is set, and other/model is not in"):
            model_of(tmp_path, container=container, model="other/model")
    assert hub.requests == []
