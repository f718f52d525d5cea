"""Ask the hub's client about a model. It reads its variables when it is imported, so this runs in a process that has
the engine's."""

import contextlib
import json
import os
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

from tidegate.workers.engines.inside.weights import INDEX, WEIGHT_SUFFIXES

TIMEOUT_S = 10
_WANTED_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]


class Revision(NamedTuple):
    """What an engine that starts now would load."""

    commit: str | None
    weights_bytes: int  # 0 if that is not known
    written_ns: int  # when its weights or its config were last written in the cache


def snapshots(name: str, revision: str | None, caches: list[str]) -> list[Path]:
    """Return that revision's folder in each of the caches that has it."""
    folders = []
    for cache in caches:
        repository = Path(cache, f"models--{name.replace('/', '--')}")
        commit = revision or "main"
        with contextlib.suppress(OSError):
            commit = (repository / "refs" / commit).read_text().strip()
        folder = repository / "snapshots" / commit
        if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir may raise)
            folders.append(folder)
    return folders


def offline_problem(name: str, revision: str | None, download_dir: str | None, needs_weights: bool) -> str | None:
    from huggingface_hub import constants

    if not constants.HF_HUB_OFFLINE:
        return None
    caches = _caches(download_dir)
    cached = snapshots(name, revision, caches)
    if not cached:
        return _not_cached(name, revision, caches)
    if needs_weights and not any(path.suffix in WEIGHT_SUFFIXES for folder in cached for path in _files(folder)):
        return f"HF_HUB_OFFLINE is set, and {cached[0]} has no weights"
    return None


def is_cached(name: str, revision: str | None, download_dir: str | None) -> bool:
    return bool(snapshots(name, revision, _caches(download_dir)))


def current_revision(name: str, revision: str | None, download_dir: str | None) -> Revision:
    """Find the revision that an engine would load, which is the cache's if the hub does not answer."""
    from huggingface_hub import HfApi, constants

    cached = snapshots(name, revision, _caches(download_dir))
    files = [path for folder in cached for path in _files(folder)]
    commit = "+".join(sorted({folder.name for folder in cached})) or None
    sizes = {path.name: path.stat().st_size for path in files}
    if not constants.HF_HUB_OFFLINE:
        with contextlib.suppress(Exception):  # the client raises many kinds, from several HTTP libraries
            info = HfApi().model_info(name, revision=revision, timeout=TIMEOUT_S, files_metadata=True)
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
            commit = info.sha
    loaded = [path for path in files if path.suffix in WEIGHT_SUFFIXES or path.name in (INDEX, "config.json")]
    weights_bytes = sum(size for file, size in sizes.items() if file.endswith(".safetensors") and "/" not in file)
    return Revision(commit, weights_bytes, max((path.stat().st_ctime_ns for path in loaded), default=0))


def read_config(name: str, revision: str | None, download_dir: str | None, may_download: bool, keeps: bool) -> str:
    """Return the text of `config.json`. A download stays in the cache only if `keeps`, and that can be written."""
    from huggingface_hub import constants, hf_hub_download

    caches = _caches(download_dir)
    for folder in snapshots(name, revision, caches):
        if (folder / "config.json").exists():
            return (folder / "config.json").read_text(errors="replace")
    if constants.HF_HUB_OFFLINE or not may_download:
        raise LookupError(_not_cached(name, revision, caches))
    cache = Path(constants.HF_HUB_CACHE).absolute()
    nearest = next(folder for folder in (cache, *cache.parents) if os.access(folder, os.F_OK))
    with tempfile.TemporaryDirectory() as temporary:
        target = cache if keeps and os.access(nearest, os.W_OK) else temporary
        path = hf_hub_download(name, "config.json", revision=revision, cache_dir=target)
        return Path(path).read_text(errors="replace")


def download(name: str, revision: str | None) -> str:
    """Return the snapshot's folder. A cached model needs no network."""
    from huggingface_hub import snapshot_download

    folder = snapshot_download(name, revision=revision, allow_patterns=_WANTED_FILES, ignore_patterns="onnx/*")
    return str(Path(folder).absolute())


def _caches(download_dir: str | None) -> list[str]:
    from huggingface_hub import constants

    return [constants.HF_HUB_CACHE, *([download_dir] if download_dir else [])]


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _not_cached(name: str, revision: str | None, caches: list[str]) -> str:
    wanted = f"revision {revision} of {name}" if revision else name
    return f"HF_HUB_OFFLINE is set, and {wanted} is not in {' or '.join(caches)}"


def main() -> None:
    """Answer one call, which is a line of JSON on standard input."""
    function, *arguments = json.loads(sys.stdin.readline())
    if function == "download":
        threading.Thread(target=_end_with_caller, daemon=True).start()
    try:
        answer = {"result": download(*arguments) if function == "download" else read_config(*arguments)}
    except ImportError:  # then this interpreter has no answer
        raise
    except Exception as error:  # the client raises many kinds, from several HTTP libraries
        answer = {"error": " ".join(str(error).split())[:400] or type(error).__name__}
    print(f"\n{json.dumps(answer)}")


def _end_with_caller() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    main()
