"""The architectures on which a prefix must outlast its engine: real widths, few layers, random weights, norms of 1."""

import dataclasses
import itertools
import math

from benchmarks.architectures.setups import SETUPS
from tests.gpu.test_wrong_answers import DRAFT_FLAGS, FLAGS
from tests.support import kept
from tests.support.gpu import engine_python
from tests.support.models import CHAT_MODEL
from tests.support.serve import IN_ENGINE, eventually

_REPORT = {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"}
_LIMITS_GIB = {"glm-5.2-mtp": 17, "qwen3-next-mtp": 10, "qwen3-next-sglang": 11, "deepseek-v4": 14}
_ON_SGLANG = {"glm-5.2-sglang": ("glm-5.2-mtp", "--speculative-algorithm=EAGLE")}
_SMALL = {
    "small-vllm": ("vllm", []),
    "small-sglang": ("sglang", []),
    "small-vllm-fp8": ("vllm", ["--kv-cache-dtype=fp8", "--attention-backend=TRITON_ATTN"]),
    "small-sglang-fp8-drafts": ("sglang", ["--kv-cache-dtype=fp8_e4m3", *DRAFT_FLAGS["sglang"]]),
}
NAMES = [*SETUPS, *_ON_SGLANG, *_SMALL]
# More than an indexer selects. A hit then computes only 2 tokens after a hybrid's state, and 130 where it replays a
# window of 128. With random weights, damage in a state or a window fades within a few more.
PROMPT_TOKENS = 18 * 256 + 130


def pools_of(name):
    """SGLang has windows and states in a pool of their own."""
    return ["cache", "side"] if name in ("deepseek-v4.1-dspark", "qwen3-next-sglang") else ["cache"]


def config(name, folder):
    """With the adapter that `damage` needs, and the one that lets any launch keep its cache."""
    settings = _launch(name)
    settings["adapters"] = [
        {"file": str(IN_ENGINE / "kept_damage.py"), "module": "tidegate.adapters.keeping.index"},
        {"file": str(IN_ENGINE / "all_proven.py"), "module": "tidegate.adapters.keeping.proven"},
    ]
    settings["env"] |= {"FAULT_FOLDER": str(folder)}
    return settings


def small_config(engine, folder, limit, **more):
    """Real weights, and a cache that takes what the limit leaves."""
    launch = _launch(f"small-{engine}") | {"memory": {"limit": limit, "floor": "1GiB"}, "max_context_tokens": 2048}
    return kept.config(launch.pop("engine"), launch.pop("model"), folder, device="cuda", **launch, **more)


def damage(served, pool):
    """Zero the blocks of that pool that have been published since the last damage."""
    (order := served.folder / "damage").write_text(pool)
    eventually(lambda: not order.exists(), 20)


def note(served, line):
    """It goes to a file too, since a test that is cut off prints nothing."""
    with (served.folder / "findings.log").open("a") as file:
        print(line, file=file)
    print(line)


def _launch(name):
    """The small ones have real weights."""
    if name in _SMALL:
        engine, flags = _SMALL[name]
        return {
            "engine": engine,
            "python": engine_python(engine),
            "model": CHAT_MODEL,
            "engine_args": [*FLAGS[engine].split(), *flags],
            "max_context_tokens": 8192,
            "memory": {"limit": "5GiB", "floor": "1GiB", "kv": "32768 tokens"},
            "prefill": {"max_chunk_tokens": 512},
            "env": {"VLLM_USE_FLASHINFER_SAMPLER": "0", "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1"},
        }
    if name in _ON_SGLANG:
        like, *flags = _ON_SGLANG[name]
        setup = dataclasses.replace(SETUPS[like], engine="sglang", args=tuple(flags))
    else:
        setup = SETUPS[name]
    settings = setup.config()
    settings["engine_args"].append(_REPORT[setup.engine])
    return settings | {"memory": {"floor": "1GiB", "kv": setup.kv_pin, "limit": f"{_LIMITS_GIB.get(name, 17)}GiB"}}


def distance(ours, theirs):
    """Return the largest difference of a logprob, up to the first token that differs."""
    largest = 0
    steps = [zip(one.logprobs["tokens"], one.logprobs["top_logprobs"], strict=True) for one in (ours, theirs)]
    for (our_token, our_top), (their_token, their_top) in zip(*steps, strict=False):
        differences = (abs(our_top[token] - their_top[token]) for token in our_top.keys() & their_top.keys())
        largest = max(largest, max(differences, default=math.inf))
        if our_token != their_token:
            break
    return largest


class OrdinaryHits:
    """A sparse indexer picks its keys in any order, so its hits differ among themselves. Other models' are equal."""

    def __init__(self, served, prompt):
        self._served = served
        self._hits = [served.ordinary_hit(prompt), *(served.answer(prompt) for _ in range(7))]
        self._spread = max(itertools.starmap(distance, itertools.combinations(self._hits, 2)))
        self.cached_tokens = self._hits[-1].cached_tokens

    def include(self, answer, name):
        nearest = min(distance(answer, hit) for hit in self._hits)
        note(self._served, f"{name}: {answer.cached_tokens} of {self.cached_tokens}; {nearest=}, spread={self._spread}")
        return answer.cached_tokens == self.cached_tokens and nearest <= self._spread
