"""Plays a meta-episode: an episode, what each seat makes of it, the next episode, and so on."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence

from mage_jax import seeds
from mage_jax.config.settings import Settings
from mage_jax.errors import UserError
from mage_jax.games import episodes
from mage_jax.games.episodes import Player
from mage_jax.games.protocol import Episode, Game, Outcome, RewardStructure, View, with_feedback
from mage_jax.games.registry import load_opponent
from mage_jax.rollout.contestants import Contestant, Demonstrator, Endpoint, LanguageModel, Script
from mage_jax.rollout.models import Model, model_of
from mage_jax.rollout.players import (
    DemonstratingPlayer,
    ModelPlayer,
    ReplayingPlayer,
    ScriptedPlayer,
)
from mage_jax.rollout.prompts import Prompter
from mage_jax.rollout.records import (
    Draws,
    Matchup,
    MetaEpisode,
    OpponentTurn,
    Stint,
    reported_episodes,
)
from mage_jax.tokens.codec import Codec


class MetaEpisodeRunner:
    """Plays meta-episodes of one game under its `settings`, any number of them at once.

    A subclass can seat other kinds of player with `fill_seat`, or watch with `play_episode`.
    """

    def __init__(self, game: Game, settings: Settings, codec: Codec) -> None:
        self._game, self._settings, self._codec = game, settings, codec
        self._prompter = Prompter(game, settings)
        self._script = functools.cache(functools.partial(load_opponent, game))

    async def play(self, matchup: Matchup) -> MetaEpisode:
        """Plays every episode of `matchup`, with each seat remembering in between."""
        agent, seat = self.fill_seat(matchup.agent, 0, matchup), matchup.seat
        stand_ins = [ReplayingPlayer(actions) for actions in matchup.replayed]
        seats = [(seat + place) % self._game.seats for place in range(self._game.seats)]
        outcomes, memories, saved = [], {}, self._saved_episodes(matchup)
        stint, seated = None, list[tuple[Contestant, Player]]()
        for index in range(len(matchup.starts)):
            if stint != (stint := matchup.stint_at(index)):
                game = self._game.with_task(stint.task, matchup.held_out)
                opponents = self._fill_other_seats(matchup, stint, index)
                seated += zip(stint.opponents, opponents, strict=True)
            if index + 1 in saved and isinstance(agent, ModelPlayer):
                memories[index + 1] = agent.memory.save()
            first = stand_ins[index] if index < len(stand_ins) else agent
            players = dict(zip(seats, [first, *opponents], strict=True))
            with contextlib.closing(self.start_episode(game, matchup, index)) as episode:
                table = [players[each] for each in range(game.seats)]
                outcomes.append(await self.play_episode(episode, table, seat))
                solved = self._settings.rollout.stop_on_success and outcomes[-1].success
                if solved or not self.has_episode(matchup, index + 1):
                    break
                staying = players if matchup.stint_at(index + 1) == stint else {seat: first}
                views = {each: self._last_view(episode, each) for each in staying}
                for player in staying.values():
                    player.look_back()
            for each, player in staying.items():
                await player.remember(views[each])
        turns = tuple(agent.turns) if isinstance(agent, ModelPlayer) else ()
        scored = tuple(outcomes[len(stand_ins) :])
        return MetaEpisode(matchup, turns, scored, memories, _opponent_turns(seated))

    def start_episode(self, game: Game, matchup: Matchup, index: int) -> Episode:
        """The episode at `index` of `matchup`, in the `game` that holds its task."""
        return game.start(matchup.starts[index], matchup.held_out)

    def has_episode(self, matchup: Matchup, index: int) -> bool:
        return index < len(matchup.starts)

    def fill_seat(self, contestant: Contestant, place: int, matchup: Matchup) -> Player:
        """The player for `contestant`, who sits so many `place`s after the agent."""
        seed = _seed_of(contestant, place, matchup)
        if isinstance(contestant, Script):
            return ScriptedPlayer(self._script(contestant.name), seed, matchup.elapsed)
        kind: Callable[..., ModelPlayer] = ModelPlayer
        if isinstance(contestant, Demonstrator):
            kind = functools.partial(DemonstratingPlayer, game=self._game, sorts=contestant.sorts)
        everyone = (matchup.agent, matchup.player, *matchup.all_opponents)
        hosted = any(isinstance(each, Endpoint) for each in everyone)
        player = kind(
            model=self._model(contestant, must_finish=place > 0),
            memory=self._prompter.new_memory(() if place else matchup.memory),
            prompter=self._prompter,
            codec=self._codec,
            draws=Draws(seed) if place or not matchup.draws else matchup.draws,
            may_cut=hosted and not isinstance(contestant, Endpoint),
            episode=matchup.elapsed + 1 if place else matchup.first_episode,
        )
        if matchup.player and not place:
            player.actor = self._model(matchup.player, must_finish=True)
        return player

    def _model(self, contestant: Contestant, must_finish: bool) -> Model:
        api, limit = self._settings.api, self._prompter.limit
        return model_of(contestant, api, self._codec, limit, must_finish)

    def _fill_other_seats(self, matchup: Matchup, stint: Stint, index: int) -> list[Player]:
        """Players who sit down, with no memory, for the episode of `matchup.starts[index]`."""
        if index:
            matchup = dataclasses.replace(matchup, elapsed=matchup.elapsed + index)
        return [self.fill_seat(each, at, matchup) for at, each in enumerate(stint.opponents, 1)]

    def _saved_episodes(self, matchup: Matchup) -> Collection[int]:
        """Those whose starting memory the memory control may borrow."""
        is_donor = matchup.held_out and matchup.first_episode == 1
        if not (is_donor and self._settings.eval.memory_control):
            return ()
        return set(reported_episodes(len(matchup.starts))[1:])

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
        reward = scale * outcome.reward
        return Outcome(reward, outcome.score, outcome.success, outcome.feedback, outcome.metrics)

    @functools.cached_property
    def _structure(self) -> RewardStructure:
        return episodes.structure(self._game)

    def _last_view(self, episode: Episode, seat: int) -> View:
        """The game knows nothing of a forfeit, but the seat should remember one."""
        view = with_feedback(episode.view(seat), episode.outcome(seat).feedback)
        stalled = episode.to_move()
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


def _opponent_turns(seated: Sequence[tuple[Contestant, Player]]) -> tuple[OpponentTurn, ...]:
    return tuple(
        OpponentTurn(contestant.name, turn.episode, turn.invalid)
        for contestant, player in seated
        if isinstance(player, ModelPlayer)
        for turn in player.turns
    )
