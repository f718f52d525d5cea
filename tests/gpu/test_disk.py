"""Prefixes on disk from a GPU's own memory, with graphs and overlapped steps."""

import shutil

import pytest

from tests.gpu import architectures
from tests.support import disk
from tests.support.disk import ServedWithDisk
from tests.support.serve import prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.gpu]


@pytest.mark.parametrize("name", architectures.NAMES)
def test_a_prefix_is_kept_or_else_loaded_exactly_or_else_computed(name, tmp_path):
    """All prompts but the last are damaged in memory. The first is damaged on the disk too."""
    config, pools = architectures.config(name, tmp_path), architectures.pools_of(name)
    config["prefix_cache"] = {"disk": {"path": str(tmp_path / "kv"), "size": "4GiB"}}
    damaged = {"lost": "cache", **{pool: pool for pool in pools}}
    prompts = {kind: prompt_of(architectures.PROMPT_TOKENS, kind) for kind in (*damaged, "sound")}
    hits, is_seen, is_exact, cached_tokens, is_loaded = {}, {}, {}, {}, {}
    with ServedWithDisk(tmp_path, config) as served:
        assert served.ready().kept()["why_not"] == ""
        for kind, prompt in prompts.items():
            hits[kind] = architectures.OrdinaryHits(served, prompt)
            architectures.note(served, f"{len(served.files())} files after {kind}")
            for file in served.files() if kind == "lost" else ():
                disk.flip_a_bit(file)
            if kind in damaged:
                architectures.damage(served, damaged[kind])
                after = served.answer(prompt)
                is_seen[kind] = not hits[kind].include(after, f"damaged {kind}") and after.cached_tokens > 4000
        fresh = served.answer(prompts["sound"][:300], cache_salt="first")
        served.crash()

        for kind, prompt in reversed(prompts.items()):
            loaded_bytes, answer = served.loaded_bytes(), served.answer(prompt)
            is_exact[kind] = hits[kind].include(answer, f"{kind} after the kill")
            cached_tokens[kind], is_loaded[kind] = answer.cached_tokens, served.loaded_bytes() > loaded_bytes
        again = served.answer(prompts["sound"][:300], cache_salt="second")
        architectures.note(served, f"{is_loaded=}; the boots differ by {architectures.distance(fresh, again)}")
        shutil.rmtree(tmp_path / "kv", ignore_errors=True)  # the files are large
        findings = f"{is_exact=} {is_loaded=} {is_seen=} {cached_tokens=}"
        assert is_exact["sound"] and not is_loaded["sound"] and all(is_seen.values()), findings
        assert all(is_exact[pool] and is_loaded[pool] for pool in pools), findings
        assert cached_tokens["lost"] == 0 and "fails its checksum" in served.log(), findings
