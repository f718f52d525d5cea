from tidegate.adapters.vllm.keeping.entries import KEY_BYTES, LINK_BYTES, Entry, on_all_ranks, place


def entry(name, parent, serial):
    """A name has one letter for each block of its prefix."""
    return Entry(name.encode().ljust(KEY_BYTES), 16 * len(name), parent.encode().ljust(LINK_BYTES), serial)


# A shared first block, an old conversation, and one that began before it and has gone on since.
ENTRIES = {
    1: entry("s", "", 1),
    2: entry("sa", "s", 2),
    7: entry("sb", "s", 3),
    4: entry("sbb", "sb", 4),
    9: entry("saa", "sa", 5),
}


def names(placement):
    return [entry.key.decode().strip() for entry in placement.entries.values()]


def test_a_block_counts_only_if_every_rank_has_the_same_entry_for_it():
    packed = {block: entry.pack() for block, entry in ENTRIES.items()}
    second = {1: packed[1], 2: packed[7], 4: packed[4], 5: packed[9]}
    assert on_all_ranks([packed, second]) == {1: ENTRIES[1], 4: ENTRIES[4]} and not on_all_ranks([packed, {}])


def test_the_oldest_conversation_is_the_first_to_go_and_from_its_end():
    placement = place(ENTRIES, 10)
    assert names(placement) == ["sbb", "sb", "saa", "sa", "s"] and not placement.sources


def test_a_smaller_cache_gets_the_warmest_and_those_beyond_it_are_moved_into_its_holes():
    placement = place(ENTRIES, 5)
    assert names(placement) == ["sb", "saa", "sa", "s"] and sorted(placement.entries) == [1, 2, 3, 4]
    assert (placement.sources, placement.targets) == ([7, 9], [3, 4])


def test_a_block_that_was_being_moved_counts_once():
    assert sorted(names(place(ENTRIES | {3: ENTRIES[9]}, 10))) == sorted(names(place(ENTRIES, 10)))
