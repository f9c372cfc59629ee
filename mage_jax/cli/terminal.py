"""One meta-episode in the terminal: `play` for a person to play or watch, or its `prompts`."""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Sequence

from ml_collections import ConfigDict
from rich.console import Console

from mage_jax import seeds
from mage_jax.errors import UserError, printable
from mage_jax.games.episodes import Move, Player
from mage_jax.games.protocol import Episode, Outcome, View
from mage_jax.population.matchmaking import demonstration_matchups, draw_switches, episode_starts
from mage_jax.population.pool import draw_lineups, fixed_part, parse_pool
from mage_jax.rollout.chat_episodes import runner_for
from mage_jax.rollout.contestants import (
    PERSON,
    SNAPSHOTS,
    Contestant,
    Lineup,
    parse_contestant,
    parse_player,
)
from mage_jax.rollout.endpoints import Endpoints
from mage_jax.rollout.meta_episode import MetaEpisodeRunner
from mage_jax.rollout.models import as_message, drive
from mage_jax.rollout.players import ModelPlayer
from mage_jax.rollout.records import Matchup, Turn
from mage_jax.rollout.replies import spell_as_listed
from mage_jax.session.session import LocalRunner, Session, open_session
from mage_jax.user_code import printing_to_stderr

_QUIT = "quit"


def play(
    workdir: str,
    config: ConfigDict,
    opponent: str | None,
    episodes: int | None,
    seat: int,
    seed: int | None,
) -> None:
    """Plays one meta-episode. `seat` is the person's or `opponent`'s, and the agent has the next.

    Any further seats go to `opponent`, or beside a person, to draws from the training pool.
    """
    if episodes is not None and not 1 <= episodes <= 100:
        raise UserError("--episodes must be from 1 to 100.")
    named = None if opponent is None else parse_contestant(opponent)
    if named == SNAPSHOTS:
        raise UserError("--opponent takes a single 'snapshot:STEP'.")
    session = open_session(config, workdir)
    name, rollout, seats = session.settings.game.name, session.settings.rollout, session.game.seats
    if seats == 1 and (named or seat):
        raise UserError(f"'{name}' has one seat: no --opponent or --seat.")
    if not 0 <= seat < seats:
        raise UserError(f"--seat must be from 0 to {seats - 1} in '{name}'.")
    seed = random.randrange(10**6) if seed is None else seed
    lineup = _lineup(session, named, seed)
    local = LocalRunner(session, opponents=lineup)
    episodes = episodes or rollout.episodes
    matchup = Matchup(
        group=0,
        opponents=lineup,
        seat=(seat + 1) % seats,
        starts=episode_starts(seeds.derive("play", seed), episodes, session.settings),
        group_seed=seed,
        member_seed=seeds.derive(seed),
        held_out=True,
        task=seeds.derive("play", "task", seed),
        player=parse_player(rollout.player),
        switches=draw_switches(seed, episodes, session.settings, lineup, seats),
    )

    runner = _NarratedRunner(session, matchup)
    runner.say(session.game.rules.strip())
    if PERSON in lineup:
        runner.say(f"Type an action, or '{_QUIT}'.", "dim")
    else:
        runner.say("You see what the agent sees, so 'you' below is the agent.", "dim")
    try:
        with contextlib.closing(runner.play(matchup)) as playing, contextlib.suppress(EOFError):
            local.finish(playing, runner.catch_up)
    finally:
        runner.sum_up()
        runner.say(f"--seed={seed} deals the same again.", "dim")


def print_prompts(workdir: str | None, config: ConfigDict) -> None:
    """Prints each turn of a meta-episode of random actions and scripted notes, with no weights."""
    session = open_session(config, workdir)
    runner = runner_for(session.game, session.limited_settings, session.codec)
    matchup = demonstration_matchups(session.games, 1)[0]
    with printing_to_stderr():
        meta = drive(runner.play(matchup), Endpoints(session.settings.api).call)
    for turn in meta.turns:
        what = "The reflection before" if turn.kind == "reflect" else "A turn of"
        prompt, reply = map(printable, turn.texts(session.codec))
        print(f"===== {what} episode {turn.episode}: a prompt of {len(turn.prompt)} tokens =====")
        print(prompt)
        print("----- A scripted reply -----")
        print(reply, end="\n\n")


def _lineup(session: Session, named: Contestant | None, seed: int) -> Lineup:
    seats = session.game.seats
    if named or seats == 1:
        return (named,) * (seats - 1) if named else ()
    pool = fixed_part(parse_pool(session.limited_settings.population.opponents))
    return (*draw_lineups(pool, seats - 1, 1, seeds.derive("play", "lineup", seed))[0], PERSON)


class _NarratedRunner(MetaEpisodeRunner):
    """Tells what one seat sees: the person's if there is one, and otherwise the agent's.

    A person is shown what the agent wrote for and during an episode only once that episode is
    over, since it would give away the agent's plan and its cards.
    """

    def __init__(self, session: Session, matchup: Matchup) -> None:
        self._watching = PERSON not in matchup.opponents
        rollout = session.limited_settings.rollout
        if not self._watching:  # Losing an episode should not end a person's game.
            rollout = dataclasses.replace(rollout, stop_on_success=False)
        settings = dataclasses.replace(session.limited_settings, rollout=rollout)
        super().__init__(session.game, settings, session.codec)
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._session = session
        self._matchup = matchup
        self._viewer = matchup.seat if self._watching else (matchup.seat - 1) % session.game.seats
        self._scores: list[float] = []
        self._episode: Episode | None = None
        self._turns: Sequence[Turn] = ()
        self._turns_told = self._events_told = 0
        self._situation_told = ""

    def say(self, text: str, style: str = "") -> None:
        """A model's text must not be able to steer the terminal."""
        self._console.print(printable(text), style=style)

    def catch_up(self) -> None:
        """Tells whatever the viewer may know by now and has not been told."""
        if self._episode is None:
            return
        if self._watching:
            self._tell_turns()
        view = self._episode.view(self._viewer)
        for event in view.events[self._events_told :]:
            self.say(event)
        if view.situation and view.situation != self._situation_told:
            self.say(view.situation)
        self._events_told, self._situation_told = len(view.events), view.situation

    def sum_up(self) -> None:
        self.say("")
        if self._scores:
            each = ", ".join(f"{score:+g}" for score in self._scores)
            self.say(f"The agent's scores: {each}. In all: {sum(self._scores):+g}.", "bold")

    def fill_seat(self, contestant: Contestant, place: int, matchup: Matchup) -> Player:
        if contestant == PERSON:
            return _Person(self.catch_up, self.say)
        return super().fill_seat(contestant, place, matchup)

    async def play_episode(self, episode: Episode, players: Sequence[Player], seat: int) -> Outcome:
        agent = players[seat]
        assert isinstance(agent, ModelPlayer)
        self.say(f"\nEpisode {len(self._scores) + 1} of {len(self._matchup.starts)}", "bold")
        self._episode, self._turns = episode, agent.turns
        self._events_told, self._situation_told = 0, ""
        self.catch_up()
        outcome = await super().play_episode(episode, players, seat)
        self.catch_up()
        self._episode = None
        if episode.to_move() is not None:
            self.say("The turns ran out.")
        self._tell_turns()
        self.say(f"The agent scores {outcome.score:+g}.", "green" if outcome.success else "yellow")
        self._scores.append(outcome.score)
        return outcome

    def _tell_turns(self) -> None:
        for turn in self._turns[self._turns_told :]:
            # Set in, so that the agent's lines cannot be taken for the game's.
            text = turn.texts(self._session.codec)[1].strip().replace("\n", "\n  | ")
            if turn.kind == "reflect":
                self.say(f"The agent's reflection before this episode: {text}", "magenta")
            elif self._prompter.replies.is_free:  # A bare action is among the events already.
                label = (
                    "The agent wrote, with no legal action" if turn.invalid else "The agent wrote"
                )
                self.say(f"{label}: {text}", "cyan")
        self._turns_told = len(self._turns)


class _Person(Player):
    """Asks until it gets a legal action, so a typo costs no turn. Leaving raises `EOFError`."""

    may_try_again = True

    def __init__(self, catch_up: Callable[[], None], say: Callable[[str], None]) -> None:
        self._catch_up = catch_up
        self._say = say

    async def act(self, view: View) -> str:
        self._catch_up()
        while True:
            typed = input(f"Your move [{' | '.join(view.actions) or 'any text'}]: ").strip()
            if (action := spell_as_listed(typed, view.actions)) in view.actions:
                return action
            if typed.lower() == _QUIT:
                raise EOFError
            if not view.actions:
                return as_message(typed)
            self._refuse(typed)

    def hear(self, move: Move) -> None:
        if move.refusal:
            self._refuse(move.action)

    def _refuse(self, typed: str | None) -> None:
        self._say(f"'{typed}' is not among your actions. Try again, or type '{_QUIT}'.")
