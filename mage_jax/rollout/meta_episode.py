"""Plays a meta-episode: an episode, what each seat makes of it, the next episode, and so on."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from mage_jax import seeds
from mage_jax.config.settings import Settings
from mage_jax.errors import UserError
from mage_jax.games import episodes
from mage_jax.games.episodes import Player
from mage_jax.games.protocol import Episode, Game, Outcome, RewardStructure, View
from mage_jax.games.registry import load_opponent
from mage_jax.rollout.contestants import Contestant, Demonstrator, Endpoint, LanguageModel, Script
from mage_jax.rollout.models import HostedModel, Model, SampledModel
from mage_jax.rollout.players import (
    DemonstratingPlayer,
    ModelPlayer,
    ReplayingPlayer,
    ScriptedPlayer,
)
from mage_jax.rollout.prompts import Prompter
from mage_jax.rollout.records import Draws, Matchup, MetaEpisode, OpponentTurn
from mage_jax.tokens.codec import Codec


class MetaEpisodeRunner:
    """Plays meta-episodes of one game under its `settings`, any number of them at once.

    A subclass can seat other kinds of player with `fill_seat`, or watch with `play_episode`.
    """

    def __init__(self, game: Game, settings: Settings, codec: Codec) -> None:
        self._game, self._settings, self._codec = game, settings, codec
        self._prompter = Prompter(game, settings.rollout, settings.prompts)
        self._script = functools.cache(functools.partial(load_opponent, game))

    async def play(self, matchup: Matchup) -> MetaEpisode:
        """Plays every episode of `matchup`, with each seat remembering in between."""
        game, seat = self._game.with_task(matchup.task, matchup.held_out), matchup.seat
        contestants = (matchup.agent, *matchup.opponents)
        agent, *opponents = (
            self.fill_seat(each, at, matchup) for at, each in enumerate(contestants)
        )
        stand_ins = [ReplayingPlayer(actions) for actions in matchup.replayed]
        seats = [(seat + place) % game.seats for place in range(game.seats)]
        outcomes = []
        for index, start in enumerate(matchup.starts):
            first = stand_ins[index] if index < len(stand_ins) else agent
            players = dict(zip(seats, [first, *opponents], strict=True))
            with contextlib.closing(game.start(start, matchup.held_out)) as episode:
                table = [players[each] for each in range(game.seats)]
                outcomes.append(await self.play_episode(episode, table, seat))
                solved = self._settings.rollout.stop_on_success and outcomes[-1].success
                if solved or len(outcomes) == len(matchup.starts):
                    break
                views = {each: self._last_view(episode, each) for each in players}
                for player in players.values():
                    player.look_back()
            for each, player in players.items():
                await player.remember(views[each])
        return _result(matchup, agent, opponents, outcomes[len(stand_ins) :])

    def fill_seat(self, contestant: Contestant, place: int, matchup: Matchup) -> Player:
        """The player for `contestant`, who sits so many `place`s after the agent."""
        seed = _seed_of(contestant, place, matchup)
        if isinstance(contestant, Script):
            first = len(matchup.memory) - len(matchup.replayed)
            return ScriptedPlayer(self._script(contestant.name), seed, first)
        model: Model = SampledModel(contestant.name, self._codec, self._prompter.limit)
        kind: Callable[..., ModelPlayer] = ModelPlayer
        if isinstance(contestant, Endpoint):
            model = HostedModel(contestant.model, self._settings.api, must_finish=place > 0)
        elif isinstance(contestant, Demonstrator):
            kind = functools.partial(DemonstratingPlayer, game=self._game, sorts=contestant.sorts)
        hosted = any(isinstance(each, Endpoint) for each in (matchup.agent, *matchup.opponents))
        return kind(
            model=model,
            memory=self._prompter.new_memory(() if place else matchup.memory),
            prompter=self._prompter,
            codec=self._codec,
            draws=Draws(seed) if place or not matchup.draws else matchup.draws,
            may_cut=hosted and not isinstance(contestant, Endpoint),
        )

    async def play_episode(self, episode: Episode, players: Sequence[Player], seat: int) -> Outcome:
        """Plays to the end, or until a seat is out of turns, and returns the agent's outcome."""
        scale, agent = self._settings.game.reward_scale, players[seat]
        pay = agent.pay if isinstance(agent, ModelPlayer) else lambda reward: None
        async for _ in episodes.play_episode(self._game, episode, players):
            pay(scale * episode.outcome(seat).reward)

        outcome, stalled = episode.outcome(seat), episode.to_move()
        if stalled is not None and self._game.seats > 1:
            outcome = episodes.after_forfeit(self._game, self._structure, outcome, stalled == seat)
            pay(scale * outcome.reward)
        if not math.isfinite(outcome.reward + outcome.score):
            raise UserError(f"{type(self._game).__name__} ended an episode with {outcome}.")
        return Outcome(scale * outcome.reward, outcome.score, outcome.success)

    @functools.cached_property
    def _structure(self) -> RewardStructure:
        return episodes.structure(self._game)

    def _last_view(self, episode: Episode, seat: int) -> View:
        """The game knows nothing of a forfeit, but the seat should remember one."""
        view, stalled = episode.view(seat), episode.to_move()
        if stalled is None or self._game.seats == 1:
            return view
        event = f"{'You' if stalled == seat else 'They'} run out of turns and lose."
        if stalled != seat and self._game.seats > 2:
            event = f"Player {stalled} runs out of turns and loses."
        return dataclasses.replace(view, events=(*view.events, event))


def _seed_of(contestant: Contestant, place: int, matchup: Matchup) -> int:
    """A scripted opponent draws alike for all members of a group, and a language model does not."""
    if not place:
        return matchup.member_seed
    shared = matchup.member_seed if isinstance(contestant, LanguageModel) else matchup.group_seed
    return seeds.derive(shared, "opponent" if place == 1 else f"opponent {place}")


def _result(
    matchup: Matchup, agent: Player, opponents: Sequence[Player], outcomes: Sequence[Outcome]
) -> MetaEpisode:
    theirs = tuple(
        OpponentTurn(contestant.name, turn.episode, turn.invalid)
        for contestant, player in zip(matchup.opponents, opponents, strict=True)
        if isinstance(player, ModelPlayer)
        for turn in player.turns
    )
    if not isinstance(agent, ModelPlayer):
        return MetaEpisode(matchup, (), tuple(outcomes), (), theirs)
    return MetaEpisode(matchup, tuple(agent.turns), tuple(outcomes), agent.memory.state, theirs)
