import itertools

from hypothesis import given
from hypothesis import strategies as st

from tidegate.adapters.resizing.spans import spans_of, without

CACHES = st.integers(1, 20).flatmap(lambda blocks: st.tuples(st.just(blocks), st.sets(st.integers(blocks, 40))))


@given(CACHES, CACHES)
def test_spans_are_sets_of_blocks(first, second):
    ours, others = ({*range(blocks), *beyond} for blocks, beyond in (first, second))
    for spans, blocks in ((spans_of(*first), ours), (without(spans_of(*first), spans_of(*second)), ours - others)):
        assert [*itertools.chain(*spans)] == sorted(blocks)
        assert all(before.stop < after.start for before, after in itertools.pairwise(spans))
