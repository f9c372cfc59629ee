"""`mage-jax play`: a meta-episode in the terminal, against a person or for one to watch."""

import contextlib
import dataclasses
import random
import re
from collections.abc import Callable

from ml_collections import ConfigDict
from rich.console import Console

from mage_jax import seeds
from mage_jax.errors import UserError
from mage_jax.games.protocol import Episode, Opponent, Outcome
from mage_jax.population.matchmaking import episode_starts
from mage_jax.rollout.contestants import NOBODY, PERSON, SNAPSHOTS, Contestant, parse_contestant
from mage_jax.rollout.meta_episode import MetaEpisodeRunner, Player
from mage_jax.rollout.parsing import spell_as_listed
from mage_jax.rollout.players import Playing, ScriptedPlayer
from mage_jax.rollout.records import Matchup, Memory, Turn
from mage_jax.session.local_runner import LocalRunner
from mage_jax.session.opening import Session, open_session

_QUIT = "quit"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def play(
    workdir: str,
    config: ConfigDict,
    opponent: str | None,
    episodes: int | None,
    seat: int,
    seed: int | None,
) -> None:
    """Plays one meta-episode. `seat` is the person's or `opponent`'s; the agent has the other."""
    if episodes is not None and not 1 <= episodes <= 100:
        raise UserError("--episodes must be from 1 to 100.")
    named = [] if opponent is None else [parse_contestant(opponent)]
    if SNAPSHOTS in named:
        raise UserError("--opponent takes a single 'snapshot:STEP'.")
    session = open_session(config, workdir)
    local = LocalRunner(session, opponents=named)
    rollout, alone = session.settings.rollout, session.game.seats == 1
    if alone and (named or seat):
        raise UserError(f"'{session.settings.game.name}' has one seat: no --opponent or --seat.")
    other = NOBODY if alone else named[0] if named else PERSON
    seed = random.randrange(10**6) if seed is None else seed
    starts = episode_starts(seeds.derive("play", seed), episodes or rollout.episodes, rollout)
    matchup = Matchup(0, other, 0 if alone else 1 - seat, starts, seed, seeds.derive(seed), True)

    runner = _NarratedRunner(session, matchup)
    runner.say(session.game.rules.strip())
    if other == PERSON:
        runner.say(f"Type an action, or '{_QUIT}'.", "dim")
    else:
        runner.say("You see what the agent sees, so 'you' below is the agent.", "dim")
    try:
        with contextlib.closing(runner.play(matchup)) as playing, contextlib.suppress(EOFError):
            local.finish(playing, runner.catch_up)
    finally:
        runner.sum_up()
        runner.say(f"--seed={seed} deals the same again.", "dim")


class _NarratedRunner(MetaEpisodeRunner):
    """Tells what one seat sees: the person's if there is one, and otherwise the agent's.

    A person is shown what the agent wrote for and during an episode only once that episode is
    over, since it would give away the agent's plan and its cards.
    """

    def __init__(self, session: Session, matchup: Matchup) -> None:
        self._watching = matchup.opponent != PERSON
        rollout = session.settings.rollout
        if not self._watching:  # Losing an episode should not end a person's game.
            rollout = dataclasses.replace(rollout, stop_on_success=False)
        super().__init__(session.game, rollout, session.settings.prompts, session.codec)
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._session = session
        self._matchup = matchup
        self._viewer = matchup.seat if self._watching else 1 - matchup.seat
        self._scores: list[float] = []
        self._episode: Episode | None = None
        self._turns: list[Turn] = []
        self._turns_told = self._events_told = 0
        self._situation_told = ""

    def say(self, text: str, style: str = "") -> None:
        """A model's text must not be able to steer the terminal."""
        self._console.print(_CONTROL_CHARACTER.sub("\ufffd", text), style=style)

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

    def fill_seat(
        self, contestant: Contestant, matchup: Matchup, seed: int, memory: Memory
    ) -> Player:
        if contestant == PERSON:
            return ScriptedPlayer(_Person(self.catch_up, self.say), seed, 0)
        return super().fill_seat(contestant, matchup, seed, memory)

    def play_episode(
        self, episode: Episode, players: dict[int, Player], seat: int
    ) -> Playing[Outcome]:
        self.say(f"\nEpisode {len(self._scores) + 1} of {len(self._matchup.starts)}", "bold")
        self._episode, self._turns = episode, players[seat].turns
        self._events_told, self._situation_told = 0, ""
        self.catch_up()
        outcome = yield from super().play_episode(episode, players, seat)
        self.catch_up()
        self._episode = None
        if episode.to_move() is not None:
            self.say("The turns ran out.")
        self._tell_turns()
        self.say(f"The agent scores {outcome.score:+g}.", "green" if outcome.success else "yellow")
        self._scores.append(outcome.score)
        return outcome

    def _tell_turns(self) -> None:
        constrained = self._session.settings.rollout.constrained
        for turn in self._turns[self._turns_told :]:
            # Set in, so that the agent's lines cannot be taken for the game's.
            text = self._session.codec.decode(turn.response.tokens).strip().replace("\n", "\n  | ")
            if turn.kind == "reflect":
                self.say(f"The agent's reflection before this episode: {text}", "magenta")
            elif not constrained:  # A bare action is among the events already.
                label = (
                    "The agent wrote, with no legal action" if turn.invalid else "The agent wrote"
                )
                self.say(f"{label}: {text}", "cyan")
        self._turns_told = len(self._turns)


class _Person(Opponent):
    """Asks until it gets a legal action, so a typo costs no turn. Leaving raises `EOFError`."""

    def __init__(self, catch_up: Callable[[], None], say: Callable[[str], None]) -> None:
        self._catch_up = catch_up
        self._say = say

    def act(self, episode: Episode, rng: random.Random) -> str:
        seat = episode.to_move()
        assert seat is not None
        actions = episode.view(seat).actions
        self._catch_up()
        while True:
            typed = input(f"Your move [{' | '.join(actions)}]: ").strip()
            if (action := spell_as_listed(typed, actions)) in actions:
                return action
            if typed.lower() == _QUIT:
                raise EOFError
            self._say(f"'{typed}' is not among your actions. Try again, or type '{_QUIT}'.")
