"""Real vLLM with prefixes on disk, and what a client and an operator can see of them."""

import mmap
import re
from pathlib import Path
from typing import NamedTuple

from tests.support import streams
from tests.support.serve import Served, eventually, prompt_of
from tidegate.adapters.disk import block_file

CONTEXT_TOKENS = 2048
KV_TOKENS = 4096


class Answer(NamedTuple):
    logprobs: dict
    cached_tokens: int


def config(model, folder, *flags, size="1GiB", **more):
    """The files go to `folder/kv`. vLLM's routes for flushes and calls to the ranks are open.

    The KV cache is not kept, so that a hit after a restart can only have come from the disk.
    """
    settings = {
        "engine_args": ["--enable-prompt-tokens-details", "--enable-prefix-caching", *flags],
        "memory": {"floor": "1GiB", "kv": f"{KV_TOKENS} tokens", "probe": False},
        "prefill": {"max_chunk_tokens": 512},
        "drain_timeout_s": 0.5,
        "prefix_cache": {"keep": False, "disk": {"path": str(folder / "kv"), "size": size}},
        "env": {"VLLM_SERVER_DEV_MODE": "1", **more.pop("env", {})},
    }
    return streams.config("vllm", model, folder, **settings | more)


class ServedWithDisk(Served):
    def __init__(self, folder, config):
        super().__init__(folder, config)
        self._root = Path(config["prefix_cache"]["disk"]["path"], "tidegate-prefixes/launches")
        self._crowds = 0

    def answer(self, prompt, **sampling):
        reply = self.complete(prompt, 8, logprobs=5, **sampling)
        return Answer(reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"])

    def ordinary_hit(self, prompt):
        """Compute the prompt, and return the answer from the KV cache once its blocks are on disk too."""
        self.complete(prompt)
        self.complete(prompt)  # for a hybrid, vLLM keeps a state where it has seen a prefix shared
        loaded_bytes = self.loaded_bytes()
        answer = self.answer(prompt)
        assert answer.cached_tokens > 0 and self.loaded_bytes() == loaded_bytes
        self.await_writes()
        return answer

    def await_writes(self):
        def is_quiet():
            files = self.files()
            self.complete([7], 4)
            return files == self.files() and not self.files("*.draft")

        eventually(is_quiet)

    def crowd_out(self):
        """Fill the KV cache with other prompts."""
        self._crowds += 1
        for number in range(2 * KV_TOKENS // CONTEXT_TOKENS):
            self.complete(prompt_of(CONTEXT_TOKENS - 8, f"crowd {self._crowds} {number}"))
        self.await_writes()

    def files(self, pattern="*", rank="*"):
        return set(self._root.glob(f"*.rank-{rank}/{pattern}"))

    def engine_metric(self, pattern):
        with self.open("/metrics") as response:
            return sum(map(float, re.findall(rf"^vllm:{pattern}.* (\S+)$", response.read().decode(), re.MULTILINE)))

    def loaded_bytes(self):
        return self.engine_metric("kv_offload_load_bytes_total")

    def post(self, route, body=None):
        self.open(route, body or {"unused": True}).close()

    def log(self):
        return "".join(path.read_text() for path in self.folder.glob("state/*/engine-0.log"))

    def restart(self, *flags):
        generation = self.json("status")["generation"]
        done = self.cli("restart", *flags)
        assert done.returncode == 0 and self.json("status")["generation"] > generation, done.stderr


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 0x40
    path.write_bytes(content)


def forge(path, content):
    """Fill a block with that content over and over, and give its file a checksum that holds."""
    size_bytes = path.stat().st_size
    block_bytes = size_bytes - block_file.ALIGNMENT_BYTES
    slot = memoryview(mmap.mmap(-1, size_bytes))
    slot[:block_bytes] = content * (block_bytes // len(content))
    block_file.write(str(path), path.parent.name.encode() + bytes.fromhex(path.name), slot, block_bytes)
