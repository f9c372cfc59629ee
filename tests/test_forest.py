from hypothesis import given, settings
from hypothesis import strategies as st

from mage_jax.forest import Forest, bucket, common_length

seeded = settings(derandomize=True, deadline=None, database=None)
sequence = st.lists(st.integers(0, 2), max_size=8).map(tuple)


def prefixes(sequences):
    return {each[:size] for each in sequences for size in range(1, len(each) + 1)}


def test_a_small_forest_is_laid_out_depth_first():
    forest = Forest()
    paths = [list(forest.add(each)) for each in [(5, 6, 7), (5, 6, 8), (5, 9), (4,)]]
    assert paths == [[0, 1, 2], [0, 1, 3], [0, 4], [5]]
    assert forest.items == [5, 6, 7, 8, 9, 4]
    assert forest.depths == [0, 1, 2, 2, 1, 0]
    assert forest.ends() == [5, 4, 3, 4, 5, 6]


@seeded
@given(st.lists(sequence, max_size=8))
def test_a_node_sees_exactly_its_own_prefix_whatever_the_order(sequences):
    forest, paths = Forest(), []
    for each in sequences:
        expected = len(forest) + forest.growth(each)
        paths.append(list(forest.add(each)))
        assert len(forest) == expected
    ends = forest.ends()
    for each, path in zip(sequences, paths, strict=True):
        assert tuple(forest.items[node] for node in path) == each
        for depth, node in enumerate(path):
            assert forest.depths[node] == depth
            assert [j for j, end in enumerate(ends) if j <= node < end] == path[: depth + 1]


@seeded
@given(st.lists(sequence, max_size=8))
def test_sorted_sequences_store_each_prefix_once(sequences):
    forest = Forest()
    for each in sorted(sequences):
        forest.add(each)
    assert len(forest) == len(prefixes(sequences))


@seeded
@given(sequence, sequence, sequence)
def test_common_length_counts_the_shared_prefixes(start, left, right):
    left, right = start + left, start + right
    assert common_length(left, right) == len(prefixes([left]) & prefixes([right]))


def test_buckets_double():
    assert [bucket(size, 3) for size in (0, 1, 3, 4, 6, 7, 12, 13)] == [3, 3, 3, 6, 6, 12, 12, 24]
