"""Prefixes on disk from a GPU's own memory, with graphs and overlapped steps."""

import pytest

from tests.gpu import architectures
from tests.support import disk
from tests.support.disk import ServedWithDisk
from tests.support.serve import prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.gpu]


def written_by(served, prompt):
    before = served.files()
    hits = architectures.OrdinaryHits(served, prompt)
    return hits, sorted(served.files() - before)


@pytest.mark.parametrize("name", architectures.NAMES)
def test_a_prefix_comes_back_exactly_and_a_damaged_one_is_computed(name, tmp_path):
    """The cache is not kept, so a hit after the kill has come from the disk. Zeros are finite in every format."""
    config = architectures.config(name)
    config["prefix_cache"] = {"keep": False, "disk": {"path": str(tmp_path / "kv"), "size": "4GiB"}}
    with ServedWithDisk(tmp_path, config) as served:
        served.ready()
        prompts = {kind: prompt_of(4650, kind) for kind in ("sound", "damaged", "forged")}
        written = {kind: written_by(served, prompt) for kind, prompt in prompts.items()}
        for file in written["damaged"][1]:
            disk.flip_a_bit(file)
        for file in written["forged"][1]:
            disk.forge(file, b"\0")
        print({kind: (len(files), {file.stat().st_size for file in files}) for kind, (_, files) in written.items()})
        served.crash()

        answers = {kind: served.answer(prompt) for kind, prompt in prompts.items()}
        print(*(line for line in served.log().splitlines() if "prefix_cache.disk" in line), sep="\n")
        is_exact = {kind: hits.include(answers[kind], kind) for kind, (hits, _) in written.items()}
        for file in served.files():  # they are large
            file.unlink()
        assert is_exact["sound"] and answers["sound"].cached_tokens > 4000
        assert answers["damaged"].cached_tokens == 0 and "fails its checksum" in served.log()
        assert answers["forged"].cached_tokens > 4000 and not is_exact["forged"]
