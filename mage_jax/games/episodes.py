"""The one loop that plays an episode, and what the seats get if one of them stalls."""

import abc
import contextlib
import dataclasses
import math
import random
import typing
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence

from mage_jax import seeds
from mage_jax.games.protocol import Episode, Game, IllegalAction, Outcome, RewardStructure, View

T = typing.TypeVar("T")
_MOST_EPISODES, _ENOUGH_RESULTS = 256, 16
_MOST_MOVES = 20_000


@dataclasses.dataclass(frozen=True, slots=True)
class Move:
    """One turn: what `seat` saw, what it sent, and whether the game took it.

    Attributes:
      action: None if the player's reply held no action.
      refusal: What the game raised, if it did. It may also apply a rule of its own to a bad move.
    """

    seat: int
    view: View
    action: str | None
    legal: bool
    refusal: IllegalAction | None = None


class Player(abc.ABC):
    """Fills one seat: a view goes in, and an action comes out.

    Attributes:
      may_try_again: Whether a refused action costs it no turn.
    """

    may_try_again = False

    def begin(self, episode: Episode, seat: int) -> None:  # noqa: B027
        """Is shown a new episode. Only a script may go by more of it than its own views."""

    @abc.abstractmethod
    async def act(self, view: View) -> str | None:
        """The action for `view`, or None if it has none."""

    def hear(self, move: Move) -> None:  # noqa: B027
        """Is told what became of its action."""

    def look_back(self) -> None:  # noqa: B027
        """Is told that the episode is over and that another will follow, before it is closed."""

    async def remember(self, view: View) -> None:  # noqa: B027
        """Is then given its last view of that episode."""


class RandomPlayer(Player):
    """Picks a listed action, or guesses at an open one. One of these can fill every seat."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng

    def begin(self, episode: Episode, seat: int) -> None:
        self._episode = episode

    async def act(self, view: View) -> str:
        if view.actions:
            return self._rng.choice(view.actions)
        return self._episode.random_action(self._rng)

    def hear(self, move: Move) -> None:
        if move.refusal and move.view.actions:
            raise move.refusal


async def play_episode(
    game: Game, episode: Episode, players: Sequence[Player]
) -> AsyncIterator[Move]:
    """Plays until `episode` is over or the seat to move has no turns left, and yields each move.

    Args:
      players: One for each seat.
    """
    for number, player in enumerate(players):
        player.begin(episode, number)
    turns_left = [game.max_turns] * game.seats
    while (seat := episode.to_move()) is not None and turns_left[seat]:
        player, view = players[seat], episode.view(seat)
        move = _submit(episode, seat, view, await player.act(view))
        if not (move.refusal and player.may_try_again):
            turns_left[seat] -= 1
        player.hear(move)
        yield move


def _submit(episode: Episode, seat: int, view: View, action: str | None) -> Move:
    if action is None:
        episode.play_nothing()
        return Move(seat, view, action, legal=False)
    try:
        episode.play(action)
    except IllegalAction as refusal:
        return Move(seat, view, action, legal=False, refusal=refusal)
    return Move(seat, view, action, legal=not episode.last_action_was_invalid())


def at_once(work: Awaitable[T]) -> T:
    """The result of `work`, which never has to wait.

    That takes no event loop, so it also works inside another's, such as a notebook's.
    """
    try:
        next(work.__await__())
    except StopIteration as finished:
        return finished.value
    raise RuntimeError(f"{work!r} had to wait, which takes an event loop.")


def moves_of(game: Game, episode: Episode, players: Sequence[Player]) -> Iterator[Move]:
    """`play_episode` for players that never wait."""
    moves = play_episode(game, episode, players)
    while move := at_once(anext(moves, None)):
        yield move


def random_moves(game: Game, episode: Episode, rng: random.Random) -> Iterator[Move]:
    """`play_episode` with every seat playing at random."""
    return moves_of(game, episode, [RandomPlayer(rng)] * game.seats)


def structure(game: Game) -> RewardStructure:
    """The game's own `reward_structure`, or else the one that the results of random play fit."""
    if game.reward_structure or game.seats == 1:
        return game.reward_structure or "general_sum"
    results = _decided_results(game)
    kinds = typing.get_args(RewardStructure) if results else ()
    return next((k for k in kinds if all(fits(k, each) for each in results)), "general_sum")


def fits(kind: RewardStructure, scores: Sequence[float]) -> bool:
    """Whether a game of this `kind` can end with these `scores`, one for each seat."""
    if kind == "zero_sum":
        return abs(math.fsum(scores)) <= 1e-6 * max(map(abs, scores))
    return kind == "general_sum" or len(set(scores)) == 1


def after_forfeit(game: Game, kind: RewardStructure, so_far: Outcome, stalled: bool) -> Outcome:
    """A seat's outcome once it has `stalled`, or another seat has, by running out of turns."""
    worst, others = game.forfeit, game.seats - 1
    if stalled or kind == "cooperative":
        return worst
    if kind == "zero_sum":
        return Outcome(-worst.reward / others, -worst.score / others, True)
    return Outcome(so_far.reward, so_far.score, False)


def _decided_results(game: Game) -> list[list[float]]:
    """Every seat's score in some random episodes that ended with any score but 0."""
    results, moves = [], 0
    for index in range(_MOST_EPISODES):
        task = game.with_task(seeds.derive("structure", "task", index), False)
        with contextlib.closing(task.start(seeds.derive("structure", index), False)) as episode:
            moves += sum(1 for _ in random_moves(game, episode, random.Random(index)))
            scores = [episode.outcome(seat).score for seat in range(game.seats)]
            if episode.to_move() is None and any(scores):
                results.append(scores)
        if len(results) == _ENOUGH_RESULTS or moves > _MOST_MOVES:
            break
    return results
