"""Plays a meta-episode: an episode, a reflection, the next episode, and so on."""

import contextlib
import dataclasses
import functools

from mage_jax import seeds
from mage_jax.config.sections.prompts import PromptSettings
from mage_jax.config.sections.rollout import RolloutSettings
from mage_jax.games.loading import load_opponent
from mage_jax.games.protocol import Episode, Game, Outcome, View
from mage_jax.rollout.contestants import Contestant, Demonstrator, Model, Script
from mage_jax.rollout.players import DemonstratingPlayer, ModelPlayer, Playing, ScriptedPlayer
from mage_jax.rollout.prompts import Prompter
from mage_jax.rollout.records import Matchup, Memory, MetaEpisode
from mage_jax.rollout.replies import reply_format
from mage_jax.tokens.chat import Codec

Player = ModelPlayer | ScriptedPlayer


class MetaEpisodeRunner:
    """Plays meta-episodes of one game under one protocol, any number of them at once.

    A subclass can seat other kinds of player with `fill_seat`, or watch with `play_episode`.
    """

    def __init__(
        self, game: Game, rollout: RolloutSettings, prompts: PromptSettings, codec: Codec
    ) -> None:
        self._game = game
        self._rollout = rollout
        self._prompter = Prompter(game, rollout, prompts)
        self._replies = reply_format(rollout, codec)
        self._script = functools.cache(functools.partial(load_opponent, game))

    def play(self, matchup: Matchup) -> Playing[MetaEpisode]:
        """Plays every episode of `matchup`, with each seat remembering in between."""
        seat = matchup.seat
        agent = self.fill_seat(matchup.agent, matchup, matchup.member_seed, matchup.memory)
        players = {seat: agent}
        if self._game.seats == 2:
            shared = (
                matchup.member_seed if isinstance(matchup.opponent, Model) else matchup.group_seed
            )
            seed = seeds.derive(shared, "opponent")
            players[1 - seat] = self.fill_seat(matchup.opponent, matchup, seed, ())

        outcomes = []
        for number, start in enumerate(matchup.starts, start=1):
            with contextlib.closing(self._game.start(start, matchup.held_out)) as episode:
                outcome = yield from self.play_episode(episode, players, seat)
                views = {each: self._last_view(episode, each) for each in players}
            outcomes.append(outcome)
            if number == len(matchup.starts) or (self._rollout.stop_on_success and outcome.success):
                break
            for each, player in players.items():
                yield from player.remember(views[each])
        return MetaEpisode(matchup, tuple(agent.turns), tuple(outcomes), agent.memory)

    def play_without_model(self, matchup: Matchup) -> MetaEpisode:
        """Plays a matchup in which no seat needs the sampler."""
        try:
            request = next(self.play(matchup))
        except StopIteration as stop:
            return stop.value
        raise ValueError(f"'{request.policy}' needs a sampler.")

    def fill_seat(
        self, contestant: Contestant, matchup: Matchup, seed: int, memory: Memory
    ) -> Player:
        """The player for `contestant`, who draws from `seed` and starts with `memory`."""
        if isinstance(contestant, Script):
            return ScriptedPlayer(self._script(contestant.name), seed, len(matchup.memory))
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
            players[seat].pay(episode.outcome(seat).reward)

        outcome = episode.outcome(seat)
        if mover is not None and self._game.seats == 2:  # Stalling must never pay.
            worst = self._game.forfeit
            outcome = worst if mover == seat else Outcome(-worst.reward, -worst.score, True)
            players[seat].pay(outcome.reward)
        return outcome

    def _last_view(self, episode: Episode, seat: int) -> View:
        """The game knows nothing of a forfeit, but the seat should remember one."""
        view, stalled = episode.view(seat), episode.to_move()
        if stalled is None or self._game.seats == 1:
            return view
        event = f"{'You' if stalled == seat else 'They'} run out of turns and lose."
        return dataclasses.replace(view, events=(*view.events, event))
