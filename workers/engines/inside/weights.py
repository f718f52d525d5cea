"""Look over a model's folder."""

import json
import os
from pathlib import Path
from typing import NamedTuple

INDEX = "model.safetensors.index.json"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


class Weights(NamedTuple):
    problem: str | None = None
    sizes: dict[str, int] | None = None
    loaded_bytes: int = 0  # a folder may have the weights twice, in two forms
    float32: bool = False


def survey(folder: Path, own_loading: bool) -> Weights:
    try:
        float32 = b"float32" in (folder / "config.json").read_bytes()
        if own_loading:  # random weights, or a file for each rank
            return Weights()
        sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.suffix in WEIGHT_SUFFIXES}
        index = folder / INDEX
        shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else set()
    except OSError as error:
        return Weights(f"{error.filename}: {error.strerror}")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        return Weights(f"{folder / INDEX} is damaged: {error!r}")
    if missing := sorted(str(name) for name in shards if not os.access(folder / str(name), os.R_OK)):
        return Weights(f"{folder} lacks {len(missing)} of its {len(shards)} shards, first {missing[0]}")
    if not (shards or any(sizes.values())):
        return Weights(f"{folder} has no weights")
    return Weights(None, sizes, sum(sizes.get(name, 0) for name in shards or {"model.safetensors"}), float32)
