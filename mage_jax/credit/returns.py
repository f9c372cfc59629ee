"""Episode signals and returns across the episodes of a meta-episode (MAGE, arXiv 2603.03680)."""

import itertools

from mage_jax.config.sections.learning import CreditSettings
from mage_jax.rollout.records import MetaEpisode


def episode_signals(meta: MetaEpisode, credit: CreditSettings) -> list[float]:
    """For each turn, E(n) of its episode, or 0 for a reflection."""
    signals = _by_episode(meta, credit)
    return [signals[turn.episode] if turn.kind == "play" else 0.0 for turn in meta.turns]


def turn_returns(meta: MetaEpisode, credit: CreditSettings) -> list[float]:
    """The return G of each turn of `meta`, under the objective and discounts in `credit`.

    It walks backwards with G ← paid + γ·G at each play turn; a reflection takes G unchanged.
    γ is `episode_discount` at an episode's last turn and `step_discount` elsewhere. `cumulative`
    pays each turn its reward; `differential` pays E(n) at the episode's last turn. An episode that
    ends before the agent moves counts as if it had one turn.
    """
    returns, running = [], 0.0
    turns_of = meta.turns_by_episode()
    for episode, signal in reversed(_by_episode(meta, credit).items()):
        turns = turns_of[episode]
        moved = any(turn.kind == "play" for turn in turns)
        paid_by_turn = credit.objective == "cumulative" and moved
        running = (0.0 if paid_by_turn else signal) + credit.episode_discount * running
        discount = 1.0  # The episode's last turn has had its discount in the line above.
        for turn in reversed(turns):
            if turn.kind == "play":
                running = (turn.reward if paid_by_turn else 0.0) + discount * running
                discount = credit.step_discount
            returns.append(running)
    return returns[::-1]


def _by_episode(meta: MetaEpisode, credit: CreditSettings) -> dict[int, float]:
    """E(n) = R(n) − R(n − 1) under the `differential` objective and R(n) under `cumulative`, where
    R(n) is the reward of episode n and R(0) = 0."""
    rewards = [outcome.reward for outcome in meta.outcomes]
    if credit.objective == "differential":
        rewards = [now - before for before, now in itertools.pairwise([0.0, *rewards])]
    return dict(enumerate(rewards, start=1))
