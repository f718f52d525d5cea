"""`DecodeGraphCache` where there is no torch."""

import pytest

from tidegate.adapters.decode_graphs import DecodeGraphCache


@pytest.mark.parametrize("steps", [None, -1, 0, 2, 5])
def test_without_a_gpu_every_call_goes_to_forward(steps):
    cache = DecodeGraphCache(lambda *args, **kwargs: (args, kwargs), 4, max_bytes=1 << 30)
    cache.begin_sequence(steps)
    assert [cache(step, self=2) for step in range(3)] == [((step,), {"self": 2}) for step in range(3)]
    assert cache.captured_positions == 0
    cache.invalidate()
    assert cache() == ((), {})


@pytest.mark.parametrize(
    ("misuse", "error", "name"),
    [
        (lambda: DecodeGraphCache(None, 4), TypeError, "forward"),
        (lambda: DecodeGraphCache(abs, -1), ValueError, "max_positions"),
        (lambda: DecodeGraphCache(abs, 4, max_bytes="1GiB"), TypeError, "max_bytes"),
        (lambda: DecodeGraphCache(abs, 4).begin_sequence(2.5), TypeError, "num_decode_steps"),
    ],
)
def test_a_bad_argument_is_named(misuse, error, name):
    with pytest.raises(error, match=name):
        misuse()
