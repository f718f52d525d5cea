"""A real engine with prefixes on disk, and what a client and an operator can see of them."""

import mmap
import re
import zlib
from pathlib import Path

from tests.support import kept
from tests.support.serve import eventually, prompt_of
from tidegate.adapters.disk import block_file

CONTEXT_TOKENS = 2048
KV_TOKENS = 4096


def config(model, folder, *flags, engine="vllm", size="1GiB", **more):
    """The files go to `folder/kv`. The KV cache is not kept, so a hit after a restart can only come from the disk."""
    settings = {
        "memory": {"floor": "1GiB", "kv": f"{KV_TOKENS} tokens", "probe": False},
        "prefill": {"max_chunk_tokens": 512},
        "prefix_cache": {"keep": False, "disk": {"path": str(folder / "kv"), "size": size}},
    }
    return kept.config(engine, model, folder, *flags, **settings | more)


class ServedWithDisk(kept.ServedWithKeptCache):
    def __init__(self, folder, config):
        super().__init__(folder, config)
        self._root = Path(config["prefix_cache"]["disk"]["path"], "tidegate-prefixes/launches")
        self._engine, self._crowds = config["engine"], 0

    def ordinary_hit(self, prompt):
        """Compute the prompt, and return the answer from the KV cache once its blocks are on disk too."""
        self.complete(prompt)
        self.complete(prompt)  # for a hybrid, vLLM keeps a state where it has seen a prefix shared
        loaded_bytes = self.loaded_bytes()
        answer = self.answer(prompt)
        assert answer.cached_tokens > 0 and self.loaded_bytes() == loaded_bytes, f"{answer.cached_tokens} cached"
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

    def loaded_bytes(self):
        return self._sum_of_loads("bytes", r"loaded (\d+) bytes")

    def load_s(self):
        return self._sum_of_loads("time", r"loaded \d+ bytes in (\S+) s")

    def _sum_of_loads(self, metric, in_log):
        if self._engine == "sglang":
            return sum(map(float, re.findall(f"prefix_cache.disk: {in_log}", self.log())))
        with self.open("/metrics") as response:
            pattern = rf"^vllm:kv_offload_load_{metric}_total.* (\S+)$"
            return sum(map(float, re.findall(pattern, response.read().decode(), re.MULTILINE)))

    def post(self, route, body=None):
        self.open(route, body or {"unused": True}).close()

    def log(self):
        return "".join(path.read_text() for path in self.folder.glob("state/*/engine-0.log"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 0x40
    path.write_bytes(content)


def forge(path, content):
    """Fill a block with that content over and over, and give its file a checksum that holds."""
    whole = path.read_bytes()
    block_bytes = max(0, len(whole) - 2 * block_file.ALIGNMENT_BYTES)
    checksum = zlib.crc32(whole[:block_bytes])
    while checksum != int.from_bytes(whole[-4:], "little"):  # only that says where the padding begins
        checksum, block_bytes = zlib.crc32(bytes([whole[block_bytes]]), checksum), block_bytes + 1
    slot = memoryview(mmap.mmap(-1, len(whole)))
    slot[:block_bytes] = content * (block_bytes // len(content))
    block_file.write(str(path), path.parent.name.encode() + bytes.fromhex(path.name), slot, block_bytes)
