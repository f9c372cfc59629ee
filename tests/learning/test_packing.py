import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mage_jax.config.settings import LearnerSettings
from mage_jax.credit import Credit
from mage_jax.learning.batches import Counts, RowShape, pack
from mage_jax.learning.learner import make_examples, minibatches
from tests import toy
from tests.credit.turns import meta_episode

CHOICES = ((1, 0), (2, 1, 1, 0), (2, 1, 2, 0))
CHOSEN = {(1, 0): [0], (2, 1, 1, 0): [0, 2], (2, 1, 2, 0): [0, 2]}  # The places of real choices.
texts = st.lists(st.integers(0, 2), min_size=1, max_size=5)
turns = st.builds(toy.turn, texts, texts) | st.builds(
    toy.turn, texts, st.sampled_from(CHOICES), st.just(CHOICES)
)


def packed(turns, shape):
    """Each turn's advantage is its index."""
    return pack([toy.example(turn, index) for index, turn in enumerate(turns)], shape)


def trained(batch):
    """(advantage, the tokens seen, the token predicted) for every target that has weight."""
    found = []
    for targets in batch.targets:
        for at in zip(*np.nonzero(targets.weight), strict=True):
            site = (*at[:2], targets.site[at])
            row, node, token = at[:2], targets.node[site], targets.token[site]
            assert row[0] < batch.microbatches and targets.weight[at] == 1
            seen = np.flatnonzero(batch.ends[row][: node + 1] > node)
            assert batch.positions[row][seen].tolist() == list(range(len(seen)))
            token = token if targets.allowed is None else targets.allowed[site][token]
            found.append((targets.advantage[at], tuple(batch.tokens[row][seen]), token))
    return sorted(found)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(turns, min_size=1, max_size=20), st.integers(1, 3), st.integers(9, 20))
def test_every_sampled_token_is_trained_once_in_its_own_context(turns, rows, tokens):
    expected = []
    for index, turn in enumerate(turns):
        reply = turn.response.tokens
        for at in CHOSEN[reply] if toy.choices_of(turn.request) else range(len(reply)):
            expected.append((index, turn.prompt + reply[:at], reply[at]))
    batch, _ = packed(turns, RowShape(rows, tokens, chunk=4, shorter=(tokens - 2, 4)))
    assert trained(batch) == sorted(expected)
    for targets in batch.targets:
        assert targets.weight.shape[-1] % 4 == 0
        assert np.all(np.diff(targets.weight) <= 0), "Padding comes last."


def test_a_stop_token_that_is_also_the_padding_is_trained():
    batch, _ = packed([toy.turn([5], [7, 8, 0]), toy.turn([5], [0])], RowShape(1, 8, 4))
    assert trained(batch) == [(0, (5,), 7), (0, (5, 7), 8), (0, (5, 7, 8), 0), (1, (5,), 0)]


def test_equal_targets_share_their_logits_but_keep_their_advantages():
    batch, counts = packed(
        [toy.turn([5], [7, 8, 0])] * 3 + [toy.turn([5], [7, 9])], RowShape(1, 8, 4)
    )
    assert counts.open == 4 and len(trained(batch)) == 11
    assert [advantage for advantage, seen, _ in trained(batch) if seen == (5,)] == [0, 1, 2, 3]


def test_a_shared_prefix_is_stored_once_in_each_row_that_needs_it():
    group = [toy.turn([5, 6, 7, member], [8, 0]) for member in (3, 1, 2)]
    assert packed(group, RowShape(1, 9, 4))[1] == Counts(separate=15, packed=9, padded=9, open=6)
    assert packed(group, RowShape(1, 8, 4))[1] == Counts(separate=15, packed=12, padded=16, open=6)


@pytest.mark.parametrize(("turns", "padded"), [(1, 6), (2, 12), (3, 16), (4, 24), (6, 32)])
def test_rows_take_the_length_that_pads_least_and_holds_every_turn(turns, padded):
    unrelated = [toy.turn([first] * 5, [0]) for first in range(turns)]
    assert packed(unrelated, RowShape(1, 16, 4, shorter=(12, 6, 4)))[1].padded == padded


def test_uneven_turns_are_padded_and_never_copied():
    batch, counts = packed([toy.turn([first] * 4, [0]) for first in range(37)], RowShape(8, 4, 4))
    assert (batch.microbatches, counts.padded) == (5, 40 * 4)
    assert [advantage for advantage, *_ in trained(batch)] == list(range(37))


def test_growing_batches_take_few_shapes():
    shapes = set()
    for size in range(1, 120, 4):
        turns = [toy.turn(toy.words(n, 1 + size // 8), toy.words(n, 4)) for n in range(size)]
        batch, _ = packed(turns, RowShape(1, 32, 8))
        shapes.add(batch.targets[0].node.shape)
    assert shapes == {(8, 1, 32), (64, 1, 32), (512, 1, 32)}


def split(turns_by_group, most_turns, seed=0, rows=0):
    """The groups of the turns in each mini-batch."""
    played = [meta_episode(*each, group=group) for group, each in enumerate(turns_by_group)] * 2
    credits = [Credit(None, np.full(len(meta.turns), meta.matchup.group)) for meta in played]
    learner = LearnerSettings(minibatch_turns=most_turns, minibatch_rows=rows)
    parts = minibatches(
        make_examples(played, credits, True, seed), learner, RowShape(1, 4, 4), seed
    )
    return [[example.advantage for example in part] for part in parts]


@pytest.mark.parametrize(("most_turns", "sizes"), [(0, [20]), (20, [20]), (9, [6, 7, 7])])
def test_minibatches_are_near_equal_and_hold_every_turn(most_turns, sizes):
    parts = split([[toy.turn([2], [3])] * 2] * 5, most_turns)
    assert [len(part) for part in parts] == sizes
    assert sorted(np.concatenate(parts)) == sorted([0, 1, 2, 3, 4] * 4)


def test_the_seed_shuffles_whole_groups():
    first, again, other = (split([[toy.turn([2], [3])]] * 9, 2, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert all(left == right for left, right in first)


def test_a_turn_without_a_real_choice_is_left_out():
    assert split([[toy.turn([2], [3, 0], choices=((3, 0),))]], most_turns=4) == []


def test_minibatches_of_rows_gather_the_groups_that_share_a_prefix():
    groups = [[toy.turn([group % 3, 5, group], [3])] for group in range(6)]
    orders = [split(groups, most_turns=1, seed=seed, rows=1) for seed in range(4)]
    for parts in orders:
        assert sorted(parts) == [[0, 0, 3, 3], [1, 1, 4, 4], [2, 2, 5, 5]]
    assert any(parts != orders[0] for parts in orders)
