"""Checks that a game and its opponents keep the promises that training relies on."""

import dataclasses
import logging
import numbers
import random
import typing
from collections.abc import Callable, Iterable, Iterator

from mage_jax.errors import UserError
from mage_jax.games import protocol
from mage_jax.games.episodes import Move, fits
from mage_jax.games.harness import (
    QUICK_MOVES,
    REFUSAL_CHANGED,
    Choose,
    Fault,
    Harness,
    Moment,
    compare,
    is_outcome,
)
from mage_jax.games.protocol import AdaptiveOpponent, Episode, Game, Opponent, View
from mage_jax.games.registry import RandomOpponent, load_opponent

# A check plays this many episodes, or fewer once they add up to this many moves.
_EPISODES, _MOVES = 64, 600
_QUICK_EPISODES = 8
_NONSENSE = ("", "no such action")
_UNSHARE = (
    "Keep all that changes in the Episode, and draw from a random.Random(seed) of its own rather "
    "than from the global one."
)


def check_game(game: Game, opponents: Iterable[str | Opponent] = ()) -> None:
    """Plays `game` at random, and raises `UserError` that describes the first fault it meets.

    Args:
      game: An instance of the game.
      opponents: Opponents to check too: instances, or names as in a config.
    """
    if not isinstance(game, Game):
        raise UserError(f"check_game needs an instance of a mage_jax.Game, but got {game!r}.")
    _check_attributes(game, thorough=True, needs_forfeit=True)
    explorer = _at_random(0, tried=set())
    for harness in _harnesses(game, thorough=True):
        with harness.reporting():
            record = _check_alone(harness, explorer)
            _check_replays(harness, record)
            _check_refusals(harness, record)
            _check_beside_another(harness, record)
    for opponent in [opponents] if isinstance(opponents, str | Opponent) else opponents:
        if game.seats == 1:
            raise UserError(f"{type(game).__name__} has one seat, so it can have no opponents.")
        if isinstance(opponent, str):
            _check_opponent(game, load_opponent(game, opponent), opponent)
        elif isinstance(opponent, Opponent):
            _check_opponent(game, opponent, type(opponent).__name__)
        else:
            raise UserError(f"An opponent must be a name or an Opponent instance: {opponent!r}.")


def quick_check(game: Game, can_stall: bool) -> None:
    """The part of `check_game` that finds what would spoil a run, by the calls that a run makes.

    Args:
      can_stall: Whether a reply can be invalid, so that a seat may run out of turns by choice.
    """
    _check_attributes(game, thorough=False, needs_forfeit=can_stall and game.seats != 1)
    warning = None
    for harness in _harnesses(game, thorough=False):
        with harness.reporting():
            with harness.episode() as episode:
                record = _play_out(harness, episode, _at_random(harness.seed))
                stalling = _why_stalling_pays(game, episode)
            _check_beside_another(harness, record)
            if stalling and can_stall:
                raise Fault(stalling)
            warning = stalling or warning
    if warning:
        logging.getLogger(__name__).warning("With free text, this would be refused. %s", warning)


def _check_attributes(game: Game, thorough: bool, needs_forfeit: bool) -> None:
    """Refuses what no rollout could use, and if `thorough`, also what is surely a slip."""

    def require(name: str, is_right: Callable[[typing.Any], object], meaning: str) -> None:
        if not (hasattr(game, name) and is_right(getattr(game, name))):
            found = repr(getattr(game, name)) if hasattr(game, name) else "missing"
            raise UserError(f"{type(game).__name__}.{name} is {found}. Set it to {meaning}.")

    kinds = typing.get_args(protocol.RewardStructure)
    require("rules", lambda rules: isinstance(rules, str), "the text that opens every prompt")
    require("max_turns", _is_count, "the turns that a seat gets, a whole number from 1")
    require("seats", _is_count, "how many play, a whole number from 1")
    require("reward_structure", lambda kind: kind in (None, *kinds), f"one of {kinds}")
    if needs_forfeit:
        require("forfeit", is_outcome, "the game's worst Outcome")
    if thorough:
        require("rules", str.strip, "the text that opens every prompt")
        for name in ("deals", "held_out_tasks"):
            require(name, lambda n: n is None or _is_count(n), "None or a whole number from 1")


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= 1


def _harnesses(game: Game, thorough: bool) -> Iterator[Harness]:
    rng = random.Random(0)
    seeds = [0, 2**63 - 1] if thorough else []
    episodes, most_moves = (_EPISODES, _MOVES) if thorough else (_QUICK_EPISODES, QUICK_MOVES)
    seeds += [rng.getrandbits(63) for _ in range(episodes - len(seeds))]
    moves = 0
    for number, seed in enumerate(seeds):
        if number >= 2 and moves >= most_moves:
            return
        harness = Harness(game, seed, held_out=number % 2 == 1, thorough=thorough)
        yield harness
        moves += len(harness.played)


def _at_random(seed: int, tried: set[str] | None = None) -> Choose:
    """Given a set, it notes there what it has tried, and prefers what it has not."""
    rng = random.Random(seed)

    def choose(episode: Episode, view: View) -> str:
        if not view.actions:
            return episode.random_action(rng)
        if tried is None:
            return rng.choice(view.actions)
        untried = [action for action in view.actions if action not in tried]
        tried.add(action := rng.choice(untried or view.actions))
        return action

    return choose


@dataclasses.dataclass(frozen=True)
class _Record:
    """An episode as it was first played. Action i led from moment i to moment i + 1."""

    actions: list[str]
    moments: list[Moment]


def _play_out(
    harness: Harness,
    episode: Episode,
    choose: Choose,
    on_refusal: Callable[[Move], None] | None = None,
) -> _Record:
    moments: list[Moment] = []
    for moment in harness.watch(episode, choose, on_refusal):
        if harness.thorough:
            harness.expect(episode, moment, "Looking at an episode changed it", "Only play() may.")
            _check_views(moments[-1] if moments else moment, moment)
        moments.append(moment)
    return _Record(harness.played, moments)


def _check_views(before: Moment, now: Moment) -> None:
    actions = _listed(now)
    if len(set(map(protocol.plain, actions)) - {""}) < len(actions):
        raise Fault(f"Actions must not be blank, and differ beyond case and spaces: {actions}.")
    for name, old in before.items():
        if name.endswith(".events") and now[name][: len(old)] != old:
            raise Fault(
                f"Events were rewritten, from {old} to {now[name]}. Only append to them, and put "
                "what changes in View.situation."
            )


def _listed(moment: Moment) -> tuple[str, ...]:
    seat = moment["to_move()"]
    return () if seat is None else moment[f"view({int(seat)}).actions"]


def _follow(
    harness: Harness,
    record: _Record,
    episode: Episode,
    fault: str,
    advice: str,
    other: Episode | None = None,
) -> Iterator[Moment]:
    """Plays `episode` as `record` was played, and pauses before each move.

    Args:
      other: Is played at random in step with it, as in a batch.
    """
    # The quick check draws its actions again, so that it makes the same calls as the first time.
    actions, draw = iter(record.actions), _at_random(harness.seed)

    def choose(episode: Episode, view: View) -> str:
        if other is not None and (seat := other.to_move()) is not None:
            other.view(seat)  # A batch reads all its views before it plays any action.
        return next(actions) if harness.thorough else draw(episode, view)

    def refused(move: Move) -> None:
        if harness.thorough:
            raise Fault(f"{fault}: {move.action!r} was legal, then not. {advice}")

    aside = dataclasses.replace(harness, played=[])
    beside = iter(()) if other is None else aside.watch(other, _at_random(harness.seed))
    again = harness.watch(episode, choose, refused)
    for expected, found in zip(record.moments, again, strict=False):
        compare(expected, found, fault, advice)
        yield found
        next(beside, None)


def _check_alone(harness: Harness, explorer: Choose) -> _Record:
    refusals: list[Move] = []
    with harness.episode() as bystander, harness.episode() as episode:
        untouched = harness.observe(bystander)
        record = _play_out(harness, episode, explorer, refusals.append)
        fault = "Episodes share state; playing one changed another"
        harness.expect(bystander, untouched, fault, _UNSHARE)
        _check_ending(harness.game, episode, all_legal=not refusals)
    return record


def _check_ending(game: Game, episode: Episode, all_legal: bool) -> None:
    seats = range(game.seats)
    if (mover := episode.to_move()) is not None:
        if game.seats > 1 and all_legal:  # A task may be too hard to end by chance.
            raise Fault(
                f"The game never ends, or max_turns is too low: seat {mover} made "
                f"{game.max_turns} legal moves and would forfeit. At the end, to_move() is None."
            )
        return
    if not all(episode.view(seat).events for seat in seats):
        raise Fault("The episode ended with no events, so later episodes could remember nothing.")
    if stalling := _why_stalling_pays(game, episode):
        raise Fault(stalling)
    scores = [episode.outcome(seat).score for seat in seats]
    if game.seats > 1 and game.reward_structure and not fits(game.reward_structure, scores):
        raise Fault(f"reward_structure is '{game.reward_structure}', but the scores were {scores}.")


def _why_stalling_pays(game: Game, episode: Episode) -> str | None:
    """Says so if running out of turns would have been better for a seat than this ending."""
    if game.seats == 1 or not is_outcome(forfeit := game.forfeit) or episode.to_move() is not None:
        return None
    for outcome in map(episode.outcome, range(game.seats)):
        if outcome.reward < forfeit.reward or outcome.score < forfeit.score or forfeit.success:
            return (
                f"Stalling would pay: forfeit is {forfeit}, but a seat ended with {outcome}. "
                "Set forfeit to the game's worst Outcome."
            )
    return None


def _check_replays(harness: Harness, record: _Record) -> None:
    with harness.episode() as episode:
        fault = "The game is not deterministic; the same seed and actions went differently"
        list(_follow(harness, record, episode, fault, "Draw everything from random.Random(seed)."))
    if deals := harness.game.deals:
        with harness.episode(offset=deals) as episode:
            fault = f"deals is {deals}, but seeds that are {deals} apart went differently"
            advice = "Use only seed % deals, or leave deals as None."
            list(_follow(harness, record, episode, fault, advice))
    with harness.episode() as episode, harness.episode() as twin, harness.episode(offset=1):
        fault = "Episodes share state; one went differently with others in progress"
        list(_follow(harness, record, episode, fault, _UNSHARE, other=twin))
    if protocol.has_tasks(harness.game):
        again = harness.draw_task()
        harness.draw_task(offset=1)
        with harness.episode(task=again) as episode:
            fault = "The same task went differently when drawn again, or after another was drawn"
            advice = "Have with_task() draw from random.Random(seed), and return a new game."
            list(_follow(harness, record, episode, fault, advice))


def _check_beside_another(harness: Harness, record: _Record) -> None:
    with (
        harness.episode(task=harness.draw_task()) as episode,
        harness.episode(offset=1, task=harness.draw_task(offset=1)) as other,
    ):
        fault = "The same seed and actions went differently beside another episode"
        list(_follow(harness, record, episode, fault, _UNSHARE, other))


def _check_refusals(harness: Harness, record: _Record) -> None:
    """Sends unlisted text before each move. A game may accept it, as a search box does."""
    fault, advice = REFUSAL_CHANGED
    with harness.episode() as episode:
        for moment in _follow(harness, record, episode, fault, advice):
            if harness.played == record.actions:
                return
            stale = [action for action in harness.played[-2:] if action not in _listed(moment)]
            for text in (*_NONSENSE, *stale):
                try:
                    move = next(harness.send(episode, lambda *_, text=text: text))
                except Exception as error:
                    raise Fault(
                        f"play({text!r}) raised {error!r}. A model can send any text: raise "
                        "mage_jax.IllegalAction for what the game cannot use."
                    ) from error
                if not move.refusal:
                    return
                harness.expect(episode, moment, f"{fault}, in play({text!r})", advice)


def _check_opponent(game: Game, opponent: Opponent, name: str) -> None:
    for harness in _harnesses(game, thorough=True):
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
    opponent, changed = protocol.ready(script), f"The opponent '{name}' changed the episode"

    def choose(episode: Episode, view: View) -> str:
        if episode.to_move() != seat:
            return episode.random_action(ours)
        before, rng_before = harness.observe(episode), theirs.getstate()
        action = opponent.act(episode, theirs)
        harness.expect(episode, before, changed, "Only look.")
        if opponent.deterministic and theirs.getstate() != rng_before:
            raise Fault(f"The opponent '{name}' uses rng, so set its deterministic to False.")
        if not isinstance(action, str):
            raise Fault(f"The opponent '{name}' returned {action!r}, not one of {view.actions}.")
        return action

    def refused(move: Move) -> None:
        action, actions = move.action, move.view.actions
        may_guess = isinstance(opponent, RandomOpponent) and not actions
        if move.seat == seat and action not in actions and not may_guess:
            listed = f", not one of {actions}" if actions else ""
            raise Fault(f"The opponent '{name}' played the illegal action {action!r}{listed}.")

    played = []
    for offset in range(3 if isinstance(opponent, AdaptiveOpponent) else 1):
        with harness.episode(offset) as episode:
            record = _play_out(harness, episode, choose, refused)
            played += record.actions
            if isinstance(opponent, AdaptiveOpponent):
                opponent.remember(episode, seat)
                harness.expect(episode, record.moments[-1], changed, "Only look.")
    return played
