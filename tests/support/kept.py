"""A real engine whose KV cache is kept, and what a client, an operator and the kernel can see of that."""

import contextlib
import os
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import psutil

from tests.support import streams
from tests.support.serve import BOOT_TIMEOUT_S, Served, eventually

KV_TOKENS = 8192
MEMFD = "/memfd:tidegate-kv-cache"
PAGE_BYTES = 4096
ADMIN_KEY = "the-operators-key"
FLAGS = {"sglang": ["--enable-cache-report"], "vllm": ["--enable-prompt-tokens-details", "--enable-prefix-caching"]}


class Answer(NamedTuple):
    logprobs: dict
    cached_tokens: int


def config(engine, model, folder, *flags, **more):
    """The routes for flushes and new weights are open on vLLM, and take the admin key on SGLang."""
    settings = {
        "engine_args": [*FLAGS[engine], *flags],
        "memory": {"floor": "1GiB", "kv": f"{KV_TOKENS} tokens", "probe": False},
        "prefill": {"max_chunk_tokens": 256},
        "drain_timeout_s": 0.5,
        "env": {"VLLM_SERVER_DEV_MODE": "1", "SGLANG_ADMIN_API_KEY": ADMIN_KEY, **more.pop("env", {})},
    }
    return streams.config(engine, model, folder, **settings | more)


class ServedWithKeptCache(Served):
    headers = MappingProxyType({**Served.headers, "Authorization": f"Bearer {ADMIN_KEY}"})

    def answer(self, prompt, **sampling):
        reply = self.complete(prompt, 8, logprobs=5, **sampling)
        details = reply["usage"]["prompt_tokens_details"] or {}
        return Answer(reply["choices"][0]["logprobs"], details.get("cached_tokens", 0))

    def ordinary_hit(self, prompt):
        self.complete(prompt)
        self.complete(prompt)  # for a hybrid, vLLM keeps a state where it has seen a prefix shared
        answer = self.answer(prompt)
        assert answer.cached_tokens > 0
        eventually(lambda: self.kept()["tokens"] >= answer.cached_tokens, 10)
        return answer

    def kept(self):
        return self.json("status")["kept_cache"]

    def flush(self):
        self.open("/reset_prefix_cache" if self._is_vllm() else "/flush_cache", {"unused": True}).close()

    def load_weights_again(self):
        if self._is_vllm():
            self.open("/collective_rpc", {"method": "reload_weights"}).close()
        else:
            self.open("/update_weights_from_disk", {"model_path": self.model, "flush_cache": False}).close()

    def _is_vllm(self):
        return self.json("status")["engine"] == "vllm"

    def last_event(self):
        return [event["message"] for event in self.json("events")["events"] if event["kind"] == "prefixes"][-1]

    @contextlib.contextmanager
    def restarted(self):
        """The body ends the running generation."""
        generation = self.json("status")["generation"]
        yield

        def is_back():
            status = self.json("status")
            return status["generation"] > generation and status["state"] == "ready"

        eventually(is_back, BOOT_TIMEOUT_S, every_s=1)

    def crash(self):
        with self.restarted():
            self.kill_rank()

    def restart(self, *flags):
        with self.restarted():
            assert self.cli("restart", *flags).returncode == 0

    def held_files(self, name=MEMFD):
        """Return the memfds that the agent holds."""
        links = Path(f"/proc/{self.process.pid}/fd").iterdir()
        return sorted(link for link in links if os.path.realpath(link).startswith(name))

    def held_bytes(self):
        return sum(file.stat().st_blocks * 512 for file in self.held_files())

    def pages(self):
        """Return the content of one of the last rank's largest memfds, by file and offset."""
        maps = Path(f"/proc/{self.json('status')['ranks'][-1]['pid']}/maps").read_text().splitlines()
        inodes = {int(line.split()[4]) for line in maps if MEMFD in line}
        ours = (file for file in self.held_files() if file.stat().st_ino in inodes)
        file, pages, offset = max(ours, key=lambda file: file.stat().st_size), {}, 0
        with file.open("rb", buffering=0) as opened, contextlib.suppress(OSError):  # past the last data
            while True:
                offset = os.lseek(opened.fileno(), offset, os.SEEK_DATA)
                pages[file, offset] = os.pread(opened.fileno(), PAGE_BYTES, offset)
                offset += PAGE_BYTES
        return pages


def overwrite(file, offset, content):
    with file.open("r+b", buffering=0) as opened:
        os.pwrite(opened.fileno(), content, offset)


def holders_of(inodes, name=MEMFD):
    """Return the processes that have one of those memfds open or mapped."""
    holders = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
            used = {int(line.split()[4]) for line in maps if name in line}
            links = (link for link in Path(f"/proc/{pid}/fd").iterdir() if os.path.realpath(link).startswith(name))
            if inodes & (used | {link.stat().st_ino for link in links}):
                holders.append(pid)
    return holders
