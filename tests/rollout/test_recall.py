"""Memory that overflows the prompt: dropped an episode at a time at first, and later in blocks."""

import itertools
import re
import sys

import pytest

from mage_jax.config.settings import CreditSettings, PromptSettings
from mage_jax.credit import assign_credit
from mage_jax.forest import Forest
from mage_jax.games.bandit import Bandit
from mage_jax.rollout.contestants import NOBODY
from mage_jax.rollout.records import Recollection
from mage_jax.tracking import play_metrics
from mage_jax.workdir.logs import transcript_line
from tests.rollout.scripts import CODEC, dice, matchup, play, text_of

LIMIT = 260  # A token is a character, so this holds seven episodes or so.
PROMPTS = PromptSettings(rules="{rules}")


def pulls(episodes, borrowed=(), **rollout):
    pairing = matchup(NOBODY, range(episodes), memory=borrowed)
    rollout = {"memory": "history", "prompt_tokens": LIMIT} | rollout
    return play(pairing, dice, Bandit(), prompts=PROMPTS, **rollout)


def shown(turn):
    return [int(number) for number in re.findall(r"Episode (\d+):", text_of(turn))]


def test_a_prompt_holds_the_latest_episodes_and_says_how_many_it_lacks():
    for turn in pulls(60).turns:
        assert len(turn.prompt) <= LIMIT
        assert shown(turn) == list(range(turn.dropped + 1, turn.episode + 1))


def test_the_first_ten_episodes_drop_one_at_a_time_and_later_ones_half():
    blocks, singly = pulls(40), pulls(40, blocks_after=1000)
    assert blocks.turns[:10] == singly.turns[:10] and blocks.turns[9].dropped
    fits = min(len(shown(turn)) - 1 for turn in singly.turns[10:])
    lengths = [len(shown(turn)) - 1 for turn in blocks.turns[10:]]
    assert min(lengths) == (fits + 1) // 2 and fits in lengths
    assert all(b == a + 1 or b <= a // 2 + 1 for a, b in itertools.pairwise(lengths))


def test_prompts_share_their_prefixes_between_drops():
    def distinct_tokens(meta):
        forest = Forest()
        for prompt in sorted(turn.prompt for turn in meta.turns):
            forest.add(prompt)
        return len(forest)

    assert 2 * distinct_tokens(pulls(99)) < distinct_tokens(pulls(99, blocks_after=1000))


def test_a_borrowed_memory_is_shown_as_far_as_it_fits():
    """The memory control must not have less to go on than the agent had."""
    memory = (Recollection(("A pays 1.",)),) * 5000
    (turn,) = pulls(1, memory).turns
    assert shown(turn) == list(range(turn.dropped + 1, 5002))
    assert LIMIT - len(turn.prompt) < len("Episode 5000:\nA pays 1.\n")


@pytest.mark.parametrize("memory", ["history", "both", "none"])
def test_ten_times_the_episodes_run_ten_times_the_lines(memory):
    def lines_run(episodes):
        counter = itertools.count()

        def trace(frame, event, argument):
            next(counter)
            return trace

        sys.settrace(trace)
        try:
            played = [pulls(episodes, memory=memory)]
            credits = assign_credit(played, CreditSettings())
            play_metrics(played, credits)
            transcript_line(played[0], CODEC, 1, credits[0])
        finally:
            sys.settrace(None)
        return next(counter)

    assert lines_run(1000) < 11 * lines_run(100)
