"""Scripted stand-ins for the sampler, which read prompts as text and answer in text."""

import contextlib
import dataclasses
import random

from mage_jax.config.settings import PromptSettings, RolloutSettings, Settings
from mage_jax.games.registry import load_game
from mage_jax.models.spec import tiny_chat
from mage_jax.rollout.contestants import NOBODY, Script
from mage_jax.rollout.meta_episode import MetaEpisodeRunner
from mage_jax.rollout.models import SampledModel
from mage_jax.rollout.prompts import fit
from mage_jax.rollout.records import Matchup
from mage_jax.rollout.replies import ACTION, Tagged
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import given_response

CHAT = tiny_chat([], [])  # A token for each character.
CODEC = Codec(CHAT)
THINKING = Codec(
    dataclasses.replace(CHAT, templates={"default": CHAT.templates["default"] + "<think>\n"})
)
PROMPTS = PromptSettings()
KUHN = load_game("kuhn", {})
# Kuhn's seeds, by the cards of the first and the second seat.
JACK_QUEEN, JACK_KING, QUEEN_JACK, QUEEN_KING, KING_JACK, KING_QUEEN = range(6)


def matchup(opponent="always_bet", starts=(KING_JACK,) * 3, seat=0, **changes):
    opponent = Script(opponent) if isinstance(opponent, str) else opponent
    fields = {"group": 0, "group_seed": 1, "member_seed": 2} | changes
    opponents = () if opponent == NOBODY else (opponent,)
    return Matchup(opponents=opponents, seat=seat, starts=tuple(starts), **fields)


def say(text, stop=True):
    return dataclasses.replace(
        given_response(CODEC.encode(text) + CODEC.stop_tokens[:1] * stop), cut_off=not stop
    )


def options_of(request):
    return getattr(request.segments[0], "options", ())


def text_of(request):
    return CODEC.decode(request.prompt)


def asks_for_note(request):
    return "note for your next episode" in text_of(request)


def bettor(request):
    """Bets in whichever form is asked for, and notes which episode it has just played."""
    text = text_of(request)
    tagged = "</" in text.splitlines()[-2]
    if asks_for_note(request):
        note = "n" + text.rpartition("Episode ")[2][0]
        return say(f"<remark>{note}</remark>") if tagged else say(note, stop=False)
    return say("<action>bet</action>" if tagged else "bet")


def dice(request):
    """Answers a constrained request at random, from its seed alone."""
    rng = random.Random(request.seed)
    if not options_of(request):
        return say(rng.choice("abcdef"))
    return given_response(rng.choice(options_of(request)))


def in_turn(*replies):
    """Gives these texts or responses, one after another."""
    waiting = iter(replies)
    return lambda request: say(reply) if isinstance(reply := next(waiting), str) else reply


def recording(sampler, asked):
    """`sampler`, which now adds each request to the list `asked`."""
    return lambda request: asked.append(request) or sampler(request)


def encode_prompt(prompt, codec, limit):
    """The tokens that the sampler gets for `prompt`, and how many entries they lack."""
    conversation, dropped = fit(prompt, codec, limit)
    request = SampledModel("agent", codec, limit).request(conversation, Tagged(ACTION, 1), 0)
    return request.prompt, dropped


def finish(playing, sampler):
    """Runs one meta-episode to its end."""
    with contextlib.closing(playing):
        try:
            request = playing.send(None)
            while True:
                request = playing.send(sampler(request))
        except StopIteration as stop:
            return stop.value


def play(pairing, sampler=bettor, game=KUHN, codec=CODEC, prompts=PROMPTS, **rollout):
    settings = Settings(rollout=RolloutSettings(**rollout), prompts=prompts)
    runner = MetaEpisodeRunner(game, settings, codec)
    return finish(runner.play(pairing), sampler)


class Rounds:
    """Answers each request after `delay(request)` further rounds, and notes what each one got."""

    def __init__(self, sampler=dice, delay=lambda request: 0):
        self.admitted = []
        self._sampler, self._delay, self._due = sampler, delay, {}

    def begun(self):
        return {}

    def round(self, requests):
        now = len(self.admitted)
        self.admitted.append(list(requests))
        for key, request in requests.items():
            self._due.setdefault(now + self._delay(request), {})[key] = self._sampler(request)
        return self._due.pop(now, {})
