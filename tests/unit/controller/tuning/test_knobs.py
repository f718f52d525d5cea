import pytest

from tidegate.controller.errors import Refusal
from tidegate.controller.tuning.knobs import knob_ranges, parse_assignments, repin

RANGES = knob_ranges(2048, None, 256, 80 << 30, 2 << 30)


def test_assignments_take_units_and_auto():
    parsed = parse_assignments(["chunk-tokens=1k", "floor_bytes = 2 GiB", "empty_cache_tokens=AUTO"])
    assert parsed == ({"chunk_tokens": 1024, "floor_bytes": 2 << 30}, ["empty_cache_tokens"])


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["chunk=512"], "did you mean chunk_tokens"),
        (["chunk_tokens"], "not KNOB=VALUE"),
        (["chunk_tokens=1k", "chunk_tokens=auto"], "given twice"),
        (["chunk_tokens=big"], "chunk_tokens: 'big' is not a number of tokens"),
    ],
)
def test_a_bad_assignment_is_refused(assignments, message):
    with pytest.raises(Refusal, match=message):
        parse_assignments(assignments)


def test_pins_are_added_and_freed():
    assert repin({"chunk_tokens": 512}, {"empty_cache_tokens": 0}, ["chunk_tokens"], RANGES) == {
        "empty_cache_tokens": 0
    }


@pytest.mark.parametrize("value", [0, 300, 2304, -256])
def test_a_chunk_out_of_range_or_off_the_alignment_is_refused_with_the_range(value):
    with pytest.raises(Refusal, match="allowed: 256 to 2048 in multiples of 256"):
        repin({}, {"empty_cache_tokens": 0, "chunk_tokens": value}, [], RANGES)


def test_a_ceiling_under_the_alignment_is_refused():
    with pytest.raises(Refusal, match="raise max_chunk_tokens to 4352"):
        knob_ranges(2048, None, 4352, 80 << 30, 2 << 30)
