"""Find a model, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tidegate.controller.config.schema import locate
from tidegate.controller.errors import Refusal
from tidegate.workers.engines.flags import loads_its_own_way, values_of
from tidegate.workers.engines.model import ModelShape

MAX_CONFIG_BYTES = 64 << 20  # a quantised model may list every one of its tensors
_WANTED_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]


@dataclass(frozen=True)
class Model:
    source: str  # a hub name or an absolute folder
    shape: ModelShape
    revision: str | None = None


def find_model(name: str, base: Path, engine_args: Sequence[str], token: str | None) -> Model:
    folder = locate(name, base)
    if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return Model(str(folder), _read_shape(folder / "config.json"))
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise Refusal(f"model: there is no folder {folder}")
    revision = next(reversed(values_of("--revision", engine_args)), None)

    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
        path = (
            cached if isinstance(cached, str) else hf_hub_download(name, "config.json", revision=revision, token=token)
        )
    except Exception as error:  # the hub's client raises many kinds, from several HTTP libraries
        raise Refusal(f"model: there is no folder {folder}, and the hub gave no {name}: {_gist(error)}") from error
    return Model(name, _read_shape(Path(path)), revision)


def fetch(model: Model, engine_args: Sequence[str], token: str | None) -> str:
    """Download a hub model with progress bars, and return what to hand the engine. A cached model needs no network."""
    if Path(model.source).is_absolute() or loads_its_own_way(engine_args):
        return model.source

    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            model.source, revision=model.revision, token=token, allow_patterns=_WANTED_FILES, ignore_patterns="onnx/*"
        )
    except Exception as error:
        raise Refusal(f"model: cannot download {model.source}: {_gist(error)}") from error
    return folder if any(Path(folder).glob("*.safetensors")) else model.source  # the engine knows the other formats


def _read_shape(path: Path) -> ModelShape:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError("it is larger than the limit of 64 MiB")
        config = json.loads(path.read_bytes())
        if not isinstance(config, dict):
            raise ValueError("it is not a JSON object")
        return ModelShape.from_config(config)
    except OSError as error:
        raise Refusal(f"model: {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise Refusal(f"model: {path}: {error}") from error


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__
