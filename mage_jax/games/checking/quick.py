"""The check that a user's game gets before every command.

It makes only the calls that a rollout makes, and refuses only what would spoil a run.
"""

import itertools
import logging
import random
from collections.abc import Iterator

from mage_jax.games.checking import values
from mage_jax.games.checking.harness import Harness
from mage_jax.games.checking.values import Fault
from mage_jax.games.protocol import Episode, Game, IllegalAction, Outcome
from mage_jax.games.random_play import try_action

_EPISODES, _MOVES = 8, 200  # It plays so many episodes, or fewer once they have so many moves.


def quick_check(game: Game, can_stall: bool) -> None:
    """Raises `UserError` at the first fault in a few random episodes.

    Args:
      can_stall: Whether a reply can be invalid, so that a seat may run out of turns by choice.
    """
    values.check_attributes(game)
    if can_stall and game.seats > 1:
        values.require(game, "forfeit", values.is_outcome(game.forfeit), "the game's worst Outcome")
    rng, moves, warning = random.Random(0), 0, None
    for index in range(_EPISODES):
        harness = Harness(game, rng.getrandbits(63), held_out=index % 2 == 1)
        with harness.reporting():
            outcomes = _play_twice(harness)
            try:
                if game.seats > 1 and values.is_outcome(game.forfeit):
                    values.check_forfeit(game, outcomes)
            except Fault as fault:
                if can_stall:
                    raise
                warning = fault
        if (moves := moves + len(harness.played)) >= _MOVES and index:
            break
    if warning:
        logging.getLogger(__name__).warning("With free text, this would be refused. %s", warning)


def _play_twice(harness: Harness) -> list[Outcome]:
    """Plays alone, and again beside another episode. Returns the outcomes, if the game ended."""
    with harness.episode() as episode:
        alone = list(_observations(harness, episode, harness.played))
        seats = range(harness.game.seats) if episode.to_move() is None else ()
        outcomes = [episode.outcome(seat) for seat in seats]
    with (
        harness.episode(task=harness.draw_task()) as episode,
        harness.episode(offset=1, task=harness.draw_task(offset=1)) as other,
    ):
        beside = _observations(harness, other, [])
        for first, again in itertools.zip_longest(
            alone, _observations(harness, episode, harness.played)
        ):
            if first != again:
                raise Fault(
                    f"The same seed and actions went differently beside another episode: {first!r}"
                    f" became {again!r}. Keep all that changes in the Episode, and draw from a"
                    " random.Random(seed) of its own rather than from the global one."
                )
            next(beside, None)
    return outcomes


def _observations(harness: Harness, episode: Episode, played: list[str]) -> Iterator[object]:
    """All that a rollout reads of an episode, checked, while it is played at random."""
    game, rng = harness.game, random.Random(harness.seed)
    turns_left = [game.max_turns] * game.seats
    for _ in range(_MOVES):
        values.check_mover(seat := episode.to_move(), game.seats)
        if seat is None or not turns_left[seat]:
            break
        turns_left[seat] -= 1
        values.check_view(view := episode.view(seat))
        yield view
        action = rng.choice(view.actions) if view.actions else episode.random_action(rng)
        try:
            try_action(episode, view, action)
        except IllegalAction:
            raise Fault(f"View.actions lists {action!r}, but play() calls it illegal.") from None
        played.append(action)
        values.check_outcome(outcome := episode.outcome(seat))
        yield outcome
    else:
        return
    for seat in range(game.seats):
        values.check_view(view := episode.view(seat))
        values.check_outcome(outcome := episode.outcome(seat))
        yield view, outcome
