"""A long prompt from disk after a full stop, beside computing it and beside the speed of the drive."""

import argparse
import json
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.architectures import models
from benchmarks.architectures.setups import DENSE, Setup
from benchmarks.harness import GIB, MIB, RUNS, device_config, new_folder, publish
from tests.support import vllm_builds
from tests.support.disk import ServedWithDisk
from tests.support.kept import FLAGS, Answer
from tests.support.models import make_llama
from tests.support.serve import prompt_of

CONTEXT_TOKENS = 131072
OVERRIDES_FLAG = {"vllm": "--hf-overrides", "sglang": "--json-model-override-args"}
DRIVE_FILE_BYTES, DRIVE_READ_BYTES, DRIVE_READERS = 2 * GIB, 8 * MIB, (1, 4, 16)


def config_for(engine: str, device: str, path: Path) -> dict[str, Any]:
    """On a GPU it is the 8B Llama with random weights. On a CPU it is a Llama of two layers, with 16 KiB a token."""
    if device == "cuda":
        config = Setup(engine, models.llama_8b, DENSE[engine].args).config()
    else:
        python = vllm_builds.cpu_python() if engine == "vllm" else device_config(engine, device)["python"]
        longer = json.dumps({"max_position_embeddings": CONTEXT_TOKENS})
        config = {
            "engine": engine,
            "device": "cpu",
            "python": python,
            "model": make_llama(python, RUNS / "heads-llama", "heads"),
            "engine_args": [f"{OVERRIDES_FLAG[engine]}={longer}"],
            "max_context_tokens": CONTEXT_TOKENS,
            "memory": {"floor": "1GiB", "kv": f"{CONTEXT_TOKENS} tokens", "probe": False},
        }
    config["engine_args"] += FLAGS[engine]
    return config | {"prefix_cache": {"disk": {"path": str(path), "size": "64GiB"}}}


def drive_bytes_per_s(folder: Path) -> float:
    """Return the best speed at which one large file is read with direct I/O."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        content = os.urandom(DRIVE_READ_BYTES)
        for _ in range(DRIVE_FILE_BYTES // DRIVE_READ_BYTES):
            file.write(content)
        file.flush()
        drop_from_page_cache([Path(file.name)])
        return max(DRIVE_FILE_BYTES / seconds_to_read(file.name, readers) for readers in DRIVE_READERS * 2)


def seconds_to_read(path: str, readers: int) -> float:
    def read_share(reader: int) -> None:
        buffer = mmap.mmap(-1, DRIVE_READ_BYTES)
        for offset in range(reader * DRIVE_READ_BYTES, DRIVE_FILE_BYTES, readers * DRIVE_READ_BYTES):
            os.preadv(descriptor, [buffer], offset)

    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    started_at = time.monotonic()
    with ThreadPoolExecutor(readers) as pool:
        list(pool.map(read_share, range(readers)))
    os.close(descriptor)
    return time.monotonic() - started_at


def drop_from_page_cache(paths: Collection[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token(served: ServedWithDisk, prompt: list[int]) -> tuple[float, Answer]:
    started_at = time.monotonic()
    answer = served.answer(prompt, max_tokens=1)
    return time.monotonic() - started_at, answer


def after_a_full_stop(config: dict[str, Any], path: Path, prompt: list[int], expected: Answer) -> dict[str, Any]:
    with ServedWithDisk(new_folder("disk"), config) as served:
        served.ready()
        drop_from_page_cache([file for file in path.rglob("*") if file.is_file()])
        first_token_s, answer = first_token(served, prompt)
        return {
            "first_token_s": first_token_s,
            "load_s": served.load_s(),
            "loaded_bytes": served.loaded_bytes(),
            "restored_tokens": answer.cached_tokens,
            "equals_an_ordinary_hit": answer == expected,
            "drive_bytes_per_s": drive_bytes_per_s(path),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=("vllm", "sglang"), default="vllm")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--stops", type=int, default=3)
    parser.add_argument("--path", type=Path, default=RUNS, help="a folder on the drive to measure")
    options = parser.parse_args()
    options.path.mkdir(parents=True, exist_ok=True)
    prompt = prompt_of(options.tokens, "disk")
    with tempfile.TemporaryDirectory(dir=options.path.absolute()) as folder:
        path = Path(folder)
        config = config_for(options.engine, options.device, path)
        with ServedWithDisk(new_folder("disk"), config) as served:
            served.ready().timeout_s = 3600
            computed_s, _ = first_token(served, prompt)
            served.await_writes()
            hit_s, expected = first_token(served, prompt)
        stops = [after_a_full_stop(config, path, prompt, expected) for _ in range(options.stops)]
    for stop in stops:
        at_drive_speed_s = stop["loaded_bytes"] / stop["drive_bytes_per_s"]
        stop["load_share_of_drive"] = at_drive_speed_s / stop["load_s"]
        stop["first_token_share_of_drive"] = at_drive_speed_s / stop["first_token_s"]
    result = {
        "tokens": options.tokens,
        "computed_s": computed_s,
        "ordinary_hit_s": hit_s,
        "from_disk_s": statistics.median(stop["first_token_s"] for stop in stops),
        "stops": stops,
    }
    publish(f"disk-{options.engine}-{options.device}", result)


if __name__ == "__main__":
    main()
