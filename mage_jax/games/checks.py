"""Checks that a game and its opponents keep the promises that training relies on."""

import itertools
import logging
import random
from collections.abc import Iterable, Iterator, Sequence

from mage_jax.errors import UserError
from mage_jax.games import episodes
from mage_jax.games.episodes import RandomPlayer, _submit
from mage_jax.games.harness import (
    Fault,
    Harness,
    Record,
    check_attributes,
    check_forfeit,
    check_mover,
    check_optional_attributes,
    check_outcome,
    check_view,
    follow,
    is_outcome,
    play_out,
    require,
)
from mage_jax.games.protocol import (
    AdaptiveOpponent,
    Episode,
    Game,
    IllegalAction,
    Opponent,
    Outcome,
    has_tasks,
    ready,
)
from mage_jax.games.registry import RandomOpponent, load_opponent

# Each check plays this many episodes, or fewer once they add up to this many moves.
_EPISODES = 64
_MOVES = 600
_NONSENSE = ("", "no such action")
_QUICK_EPISODES, _QUICK_MOVES = 8, 200


def check_game(game: Game, opponents: Iterable[str | Opponent] = ()) -> None:
    """Plays `game` at random, and raises `UserError` that describes the first fault it meets.

    Args:
      game: An instance of the game.
      opponents: Opponents to check too: instances, or names as in a config.
    """
    if not isinstance(game, Game):
        raise UserError(f"check_game needs an instance of a mage_jax.Game, but got {game!r}.")
    check_attributes(game)
    check_optional_attributes(game)
    explorer = _Explorer()
    for harness in _harnesses(game):
        with harness.reporting():
            record = _check_alone(harness, explorer)
            _check_ending(game, record)
            _check_replay(harness, record)
            _check_side_by_side(harness, record)
            _check_refusals(harness, record)
            if has_tasks(game):
                _check_task(harness, record)
    for opponent in [opponents] if isinstance(opponents, str | Opponent) else opponents:
        if game.seats == 1:
            raise UserError(f"{type(game).__name__} has one seat, so it can have no opponents.")
        if isinstance(opponent, str):
            _check_opponent(game, load_opponent(game, opponent), opponent)
        elif isinstance(opponent, Opponent):
            _check_opponent(game, opponent, type(opponent).__name__)
        else:
            raise UserError(f"An opponent must be a name or an Opponent instance: {opponent!r}.")


class _Explorer:
    """Plays at random, but prefers actions that it has never tried."""

    def __init__(self) -> None:
        self._rng = random.Random(0)
        self._tried: set[str] = set()

    def __call__(self, episode: Episode, actions: Sequence[str]) -> str:
        if not actions:
            return episode.random_action(self._rng)
        action = self._rng.choice([new for new in actions if new not in self._tried] or actions)
        self._tried.add(action)
        return action


def _harnesses(game: Game) -> Iterator[Harness]:
    rng = random.Random(0)
    seeds = [0, 2**63 - 1, *(rng.getrandbits(63) for _ in range(_EPISODES - 2))]
    moves = 0
    for number, seed in enumerate(seeds):
        if number >= 2 and moves >= _MOVES:
            return
        harness = Harness(game, seed, held_out=number % 4 in (1, 2))
        yield harness
        moves += len(harness.played)


_SHARED = "Episodes share state"
_UNSHARE = "Keep all that changes, a random.Random(seed) included, in the Episode instance."


def _check_alone(harness: Harness, explorer: _Explorer) -> Record:
    with harness.episode() as bystander, harness.episode() as episode:
        untouched = harness.observe(bystander)
        record = play_out(harness, episode, explorer)
        harness.expect(bystander, untouched, f"{_SHARED}; playing one changed another", _UNSHARE)
    return record


def _check_ending(game: Game, record: Record) -> None:
    last = record.moments[-1]
    if last.to_move is None and not all(view.events for view in last.views):
        raise Fault("The episode ended with no events, so later episodes could remember nothing.")
    if game.seats == 1:  # A task may be too hard to end by chance; `max_turns` cuts it off.
        return
    if last.to_move is None:
        check_forfeit(game, last.outcomes)
        _check_structure(game, [outcome.score for outcome in last.outcomes])
    elif not record.refused:
        raise Fault(
            f"The game never ends, or max_turns is too low: seat {last.to_move} made "
            f"{game.max_turns} legal moves and would forfeit. At the end, to_move() is None."
        )


def _check_structure(game: Game, scores: Sequence[float]) -> None:
    if game.reward_structure and not episodes.fits(game.reward_structure, scores):
        raise Fault(f"reward_structure is '{game.reward_structure}', but the scores were {scores}.")


def _check_replay(harness: Harness, record: Record) -> None:
    fault = "The game is not deterministic; the same seed and actions went differently"
    replays = [(0, fault, "Draw everything from random.Random(seed).")]
    if deals := harness.game.deals:
        fault = f"deals is {deals}, but seeds that are {deals} apart went differently"
        replays.append((deals, fault, "Use only seed % deals, or leave deals as None."))
    for offset, fault, advice in replays:
        with harness.episode(offset) as episode:
            list(follow(harness, record, [episode], fault, advice))


def _check_side_by_side(harness: Harness, record: Record) -> None:
    """Finds what shows only with several in progress, such as a generator kept on the game."""
    with harness.episode() as first, harness.episode() as second, harness.episode(offset=1):
        fault = f"{_SHARED}; one went differently with others in progress"
        list(follow(harness, record, [first, second], fault, _UNSHARE))


def _check_task(harness: Harness, record: Record) -> None:
    again = harness.draw_task()
    harness.draw_task(offset=1)
    with harness.episode(task=again) as episode:
        fault = "The same task went differently when drawn again, or after another was drawn"
        advice = "Have with_task() draw from random.Random(seed), and return a new game."
        list(follow(harness, record, [episode], fault, advice))


def _check_refusals(harness: Harness, record: Record) -> None:
    """Sends unlisted text before each move. A game may accept it, as a search box does."""
    fault, advice = "An illegal action changed the episode", "Raise before changing anything."
    with harness.episode() as episode:
        for moment in follow(harness, record, [episode], fault, advice):
            assert moment.to_move is not None
            listed = moment.views[moment.to_move].actions
            stale = [action for action in harness.played[-2:] if action not in listed]
            for text in (*_NONSENSE, *stale):
                try:
                    episode.play(text)
                except IllegalAction:
                    harness.expect(episode, moment, f"{fault}, in play({text!r})", advice)
                except Exception as error:
                    raise Fault(
                        f"play({text!r}) raised {error!r}. A model can send any text: raise "
                        "mage_jax.IllegalAction for what the game cannot use."
                    ) from error
                else:
                    harness.played = record.actions
                    return


def _check_opponent(game: Game, opponent: Opponent, name: str) -> None:
    for harness in _harnesses(game):
        with harness.reporting():
            for seat in range(game.seats):
                first, again = (_play_against(harness, opponent, name, seat) for _ in range(2))
                if first != again:
                    raise Fault(
                        f"The opponent '{name}' played differently given the same episode and "
                        "rng. It must use no randomness but rng, and keep no state unless it is a "
                        "mage_jax.AdaptiveOpponent."
                    )


def _play_against(harness: Harness, script: Opponent, name: str, seat: int) -> list[str]:
    """The actions of a meta-episode in which `script` has `seat`, and the others play at random.

    It has three episodes if the script has a memory, and otherwise one.
    """
    ours, theirs = random.Random(harness.seed), random.Random(harness.seed + 1)
    opponent, changed = ready(script), f"The opponent '{name}' changed the episode"

    def choose(episode: Episode, actions: Sequence[str]) -> str:
        if episode.to_move() != seat:
            return episode.random_action(ours)
        before, rng_before = harness.observe(episode), theirs.getstate()
        action = opponent.act(episode, theirs)
        harness.expect(episode, before, changed, "Only look.")
        if opponent.deterministic and theirs.getstate() != rng_before:
            raise Fault(f"The opponent '{name}' uses rng, so set its deterministic to False.")
        if not isinstance(action, str):
            raise Fault(f"The opponent '{name}' returned {action!r}, not one of {actions}.")
        return action

    def refused(mover: int, action: str, actions: Sequence[str]) -> None:
        if mover == seat and (actions or not isinstance(opponent, RandomOpponent)):
            listed = f", not one of {actions}" if actions else ""
            raise Fault(f"The opponent '{name}' played the illegal action {action!r}{listed}.")

    played = []
    for offset in range(3 if isinstance(opponent, AdaptiveOpponent) else 1):
        with harness.episode(offset) as episode:
            record = play_out(harness, episode, choose, refused)
            played += record.actions
            if isinstance(opponent, AdaptiveOpponent):
                opponent.remember(episode, seat)
                harness.expect(episode, record.moments[-1], changed, "Only look.")
    return played


def quick_check(game: Game, can_stall: bool) -> None:
    """Raises `UserError` at the first fault in a few random episodes.

    Args:
      can_stall: Whether a reply can be invalid, so that a seat may run out of turns by choice.
    """
    check_attributes(game)
    if can_stall and game.seats > 1:
        require(game, "forfeit", is_outcome(game.forfeit), "the game's worst Outcome")
    rng, moves, warning = random.Random(0), 0, None
    for index in range(_QUICK_EPISODES):
        harness = Harness(game, rng.getrandbits(63), held_out=index % 2 == 1)
        with harness.reporting():
            outcomes = _play_twice(harness)
            try:
                if game.seats > 1 and is_outcome(game.forfeit):
                    check_forfeit(game, outcomes)
            except Fault as fault:
                if can_stall:
                    raise
                warning = fault
        if (moves := moves + len(harness.played)) >= _QUICK_MOVES and index:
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
    for _ in range(_QUICK_MOVES):
        check_mover(seat := episode.to_move(), game.seats)
        if seat is None or not turns_left[seat]:
            break
        turns_left[seat] -= 1
        check_view(view := episode.view(seat))
        yield view
        action = rng.choice(view.actions) if view.actions else episode.random_action(rng)
        try:
            RandomPlayer(rng).hear(_submit(episode, seat, view, action))
        except IllegalAction:
            raise Fault(f"View.actions lists {action!r}, but play() calls it illegal.") from None
        played.append(action)
        check_outcome(outcome := episode.outcome(seat))
        yield outcome
    else:
        return
    for seat in range(game.seats):
        check_view(view := episode.view(seat))
        check_outcome(outcome := episode.outcome(seat))
        yield view, outcome
