"""Bernoulli bandits, and rock-paper-scissors against the tournament bots."""

import random
import statistics

import pyspiel
import pytest

import mage_jax
from mage_jax.config.settings import RolloutSettings, Settings
from mage_jax.games.bandit import Bandit
from mage_jax.games.episodes import at_once
from mage_jax.games.roshambo import BOTS, Roshambo
from mage_jax.rollout.contestants import NOBODY, Script
from mage_jax.rollout.meta_episode import MetaEpisodeRunner
from tests.rollout.scripts import CODEC, dice, matchup

THROWS = ("rock", "paper", "scissors")


def runner(game):
    return MetaEpisodeRunner(game, Settings(rollout=RolloutSettings(memory="none")), CODEC)


@pytest.mark.parametrize("game", [Bandit, Roshambo])
def test_the_games_conform(game):
    mage_jax.check_game(game())


def test_an_arm_keeps_its_chance_through_a_task_and_each_pull_is_fresh():
    task = Bandit().with_task(3, False)
    for arm, chance in task.chances.items():
        pulls = [task.start(seed, False) for seed in range(2000)]
        for pull in pulls:
            pull.play(arm)
        assert statistics.fmean(p.outcome(0).score for p in pulls) == pytest.approx(
            chance, abs=0.04
        )
    assert task.chances != Bandit().with_task(3, True).chances


def test_greedy_play_of_ten_pulls_comes_close_to_the_bayes_optimum():
    """That optimum is 6.660, and the standard error here is 0.05."""
    bandit = runner(Bandit())
    pairings = (
        matchup(NOBODY, range(10 * n, 10 * n + 10), agent=Script("greedy"), task=n)
        for n in range(2000)
    )
    played = (at_once(bandit.play(each)) for each in pairings)
    total = statistics.fmean(sum(outcome.score for outcome in meta.outcomes) for meta in played)
    assert total == pytest.approx(6.6, abs=0.15)


@pytest.mark.parametrize("name", ["rotatebot", "copybot", "freqbot2", "pibot", "debruijn81"])
@pytest.mark.parametrize("seat", [0, 1])
def test_a_bot_and_the_scores_are_openspiels_own(name, seat):
    game, rng = Roshambo(), random.Random(0)
    state = pyspiel.load_game(
        "repeated_game(stage_game=matrix_rps(),num_repetitions=1000)"
    ).new_initial_state()
    theirs, ours = pyspiel.make_roshambo_bot(seat, name, 1000), game.opponent(name).fresh()
    for number in range(60):
        throw, mine = game.start(number, False), rng.randrange(3)
        for mover in (0, 1):
            throw.play(ours.act(throw, rng) if mover == seat else THROWS[mine])
        ours.remember(throw, seat)
        state.apply_actions([theirs.step(state) if mover == seat else mine for mover in (0, 1)])
        assert [throw.outcome(each).score for each in (0, 1)] == list(state.rewards())


def test_interleaved_matches_against_all_43_bots_replay_from_their_seeds():
    roshambo = runner(Roshambo())
    pairings = [
        matchup(bot, range(40), group_seed=seed, member_seed=seed)
        for bot in BOTS
        for seed in (1, 2)
    ]

    def in_step(playings):
        results, answers = {}, dict.fromkeys(range(len(playings)))
        while answers:
            for key in list(answers):
                try:
                    answers[key] = dice(playings[key].send(answers[key]))
                except StopIteration as stop:
                    results[key] = stop.value.outcomes
                    del answers[key]
        return [results[key] for key in sorted(results)]

    alone = [in_step([roshambo.play(each)])[0] for each in pairings]
    assert len(BOTS) == 43 and in_step([roshambo.play(each) for each in pairings]) == alone


def test_a_bot_plays_on_past_the_length_of_its_match():
    pairing = matchup("rockbot", range(1003), agent=Script("copybot"))
    scores = [each.score for each in at_once(runner(Roshambo()).play(pairing)).outcomes]
    assert len(scores) == 1003 and sum(scores) >= 1001
