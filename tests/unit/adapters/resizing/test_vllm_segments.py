from types import SimpleNamespace

import pytest

from tidegate.adapters.vllm.reserving import _unfit, segments_of


def tensor(layers, layer_stride, block_stride, offset=0, size=600, **more):
    return SimpleNamespace(
        size=size, layers=range(layers), layer_stride=layer_stride, block_stride=block_stride, offset=offset, **more
    )


@pytest.mark.parametrize(
    ("tensors", "segments"),
    [
        ([tensor(3, 200, 20), tensor(2, 200, 20)], [(0, 20), (200, 20), (400, 20)]),  # two groups, overlaid
        ([tensor(2, 250, 25), tensor(2, 50, 5, 500)], [(0, 25), (250, 25), (500, 5), (550, 5)]),  # with an indexer
        ([tensor(3, 20, 60)], [(0, 60)]),  # blocks outermost
        ([tensor(2, 300, 15)], [(0, 15), (150, 15), (300, 15), (450, 15)]),  # heads outside the blocks
        ([tensor(2, 260, 25), tensor(1, 50, 5, 520)], []),  # padded apart
        ([tensor(3, 200, 20, host_resident=True)], []),
        ([], []),
    ],
)
def test_every_byte_of_a_cache_belongs_to_one_block_or_it_is_not_resized(tensors, segments):
    assert segments_of(SimpleNamespace(kv_cache_tensors=tensors, num_blocks=10)) == segments


@pytest.mark.parametrize(("cache", "why"), [({}, ""), ({"use_replayssm": True}, "ReplaySSM")])
def test_a_cache_with_state_outside_its_blocks_is_not_resized(cache, why):
    config = SimpleNamespace(kv_transfer_config=None, model_config=None, cache_config=SimpleNamespace(**cache))
    assert _unfit(config, by_block=True).partition(" ")[0] == why
