"""Plays a meta-episode: an episode, a reflection, the next episode, and so on."""

import contextlib
import dataclasses
import functools
import math

from mage_jax import seeds
from mage_jax.config.settings import PromptSettings, RolloutSettings
from mage_jax.errors import UserError
from mage_jax.games import episodes
from mage_jax.games.protocol import Episode, Game, Outcome, RewardStructure, View
from mage_jax.games.registry import load_opponent
from mage_jax.rollout.contestants import Contestant, Demonstrator, Endpoint, LanguageModel, Script
from mage_jax.rollout.players import (
    DemonstratingPlayer,
    EndpointPlayer,
    ModelPlayer,
    Player,
    Playing,
    ReplayingPlayer,
    ScriptedPlayer,
)
from mage_jax.rollout.prompts import Prompter
from mage_jax.rollout.records import Matchup, Memory, MetaEpisode
from mage_jax.rollout.replies import reply_format
from mage_jax.tokens.chat import Codec


class MetaEpisodeRunner:
    """Plays meta-episodes of one game under one protocol, any number of them at once.

    A subclass can seat other kinds of player with `fill_seat`, or watch with `play_episode`.
    """

    def __init__(
        self,
        game: Game,
        rollout: RolloutSettings,
        prompts: PromptSettings,
        codec: Codec,
        reward_scale: float = 1,
    ) -> None:
        self._game = game
        self._rollout = rollout
        self._reward_scale = reward_scale
        self._prompter = Prompter(game, rollout, prompts)
        self._replies = reply_format(rollout, codec)
        self._script = functools.cache(functools.partial(load_opponent, game))

    def play(self, matchup: Matchup) -> Playing[MetaEpisode]:
        """Plays every episode of `matchup`, with each seat remembering in between."""
        game, seat = self._game.with_task(matchup.task, matchup.held_out), matchup.seat
        agent = self.fill_seat(matchup.agent, matchup, matchup.member_seed, matchup.memory)
        if matchup.shift is not None:
            agent.share_draws(seeds.derive(matchup.group_seed, "agent"), matchup.shift)
        opponents = self._seat_opponents(matchup)
        stand_ins = [ReplayingPlayer(actions) for actions in matchup.replayed]
        outcomes = []
        for index, start in enumerate(matchup.starts):
            players = {seat: stand_ins[index] if index < len(stand_ins) else agent} | opponents
            with contextlib.closing(game.start(start, matchup.held_out)) as episode:
                outcomes.append((yield from self.play_episode(episode, players, seat)))
                solved = self._rollout.stop_on_success and outcomes[-1].success
                if solved or len(outcomes) == len(matchup.starts):
                    break
                views = {each: self._last_view(episode, each) for each in players}
                for each, player in players.items():
                    player.look_back(episode, each)
            for each, player in players.items():
                yield from player.remember(views[each])
        own = tuple(outcomes[len(stand_ins) :])
        return MetaEpisode(matchup, tuple(agent.turns), own, agent.memory)

    def play_without_model(self, matchup: Matchup) -> MetaEpisode:
        """Plays a matchup in which no seat needs the sampler."""
        try:
            next(self.play(matchup))
        except StopIteration as stop:
            return stop.value
        raise ValueError(f"A seat of {matchup} needs a language model.")

    def fill_seat(
        self, contestant: Contestant, matchup: Matchup, seed: int, memory: Memory
    ) -> Player:
        """The player for `contestant`, who draws from `seed` and starts with `memory`."""
        if isinstance(contestant, Script):
            first = len(matchup.memory) - len(matchup.replayed)
            return ScriptedPlayer(self._script(contestant.name), seed, first)
        if isinstance(contestant, Endpoint):
            return EndpointPlayer(contestant.model, seed, self._prompter, self._replies, memory)
        if isinstance(contestant, Demonstrator):  # It spells whole replies, and needs no guidance.
            unguided = dataclasses.replace(self._rollout, guided=False)
            replies = reply_format(unguided, self._replies.codec)
            return DemonstratingPlayer(
                contestant.name,
                seed,
                self._prompter,
                replies,
                game=self._game,
                sorts=contestant.sorts,
            )
        return ModelPlayer(contestant.name, seed, self._prompter, self._replies, memory)

    def play_episode(
        self, episode: Episode, players: dict[int, Player], seat: int
    ) -> Playing[Outcome]:
        """Plays to the end, or until a seat is out of turns, and returns the agent's outcome."""
        turns_left = dict.fromkeys(players, self._game.max_turns)
        while (mover := episode.to_move()) is not None and turns_left[mover]:
            turns_left[mover] -= 1
            yield from players[mover].act(episode, mover)
            players[seat].pay(self._reward_scale * episode.outcome(seat).reward)

        outcome = episode.outcome(seat)
        if mover is not None and self._game.seats > 1:
            outcome = episodes.after_forfeit(self._game, self._structure, outcome, mover == seat)
            players[seat].pay(self._reward_scale * outcome.reward)
        if not math.isfinite(outcome.reward + outcome.score):
            raise UserError(f"{type(self._game).__name__} ended an episode with {outcome}.")
        return Outcome(self._reward_scale * outcome.reward, outcome.score, outcome.success)

    @functools.cached_property
    def _structure(self) -> RewardStructure:
        return episodes.structure(self._game)

    def _seat_opponents(self, matchup: Matchup) -> dict[int, Player]:
        """A script draws alike for all members of a group, and a language model does not."""
        players = {}
        for place, opponent in enumerate(matchup.opponents, start=1):
            sampled = isinstance(opponent, LanguageModel)
            shared = matchup.member_seed if sampled else matchup.group_seed
            seed = seeds.derive(shared, "opponent" if place == 1 else f"opponent {place}")
            seat = (matchup.seat + place) % self._game.seats
            players[seat] = self.fill_seat(opponent, matchup, seed, ())
        return players

    def _last_view(self, episode: Episode, seat: int) -> View:
        """The game knows nothing of a forfeit, but the seat should remember one."""
        view, stalled = episode.view(seat), episode.to_move()
        if stalled is None or self._game.seats == 1:
            return view
        event = f"{'You' if stalled == seat else 'They'} run out of turns and lose."
        if stalled != seat and self._game.seats > 2:
            event = f"Player {stalled} runs out of turns and loses."
        return dataclasses.replace(view, events=(*view.events, event))
