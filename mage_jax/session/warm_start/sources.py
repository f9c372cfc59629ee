"""Where each step of a warm start gets its examples. They depend on the seed and the step alone."""

import functools
import random
from collections.abc import Callable, Sequence

from mage_jax import seeds
from mage_jax.config.sections.learning import SCRIPTED
from mage_jax.errors import UserError
from mage_jax.learning.packing import Example, make_example
from mage_jax.population.matchmaking import demonstration_matchups
from mage_jax.rollout.players import scripted_notes
from mage_jax.rollout.probing import probe_game
from mage_jax.sampling.drawing import SamplingOptions
from mage_jax.session.opening import Session
from mage_jax.session.runner import RolloutRunner
from mage_jax.session.warm_start.conversations import Line, read_chat_file, read_transcripts
from mage_jax.tokens.requests import given_response
from mage_jax.workdir import storage
from mage_jax.workdir.layout import Workdir

Source = Callable[[RolloutRunner, int], list[Example]]  # Takes the step, from 1.


def open_source(session: Session) -> Source:
    """The source that the config names. All of it is checked now, before anything is compiled."""
    settings = session.settings
    if settings.warm_start.source == SCRIPTED:
        last = probe_game(session.game, settings.rollout, settings.prompts, 1)[-1]
        scripted_notes(session.game, last.view, settings.warm_start.notes)
        return functools.partial(_scripted, session)
    path = storage.resolve(settings.warm_start.source)
    lines = read_transcripts(Workdir(path)) if path.is_dir() else read_chat_file(path)
    encoded = [examples for line in lines if (examples := _encode(line, session))]
    if not encoded:
        raise UserError(f"warm_start.source {path} holds no example to learn from.")
    return lambda runner, step: _next_lines(encoded, settings.warm_start.batch, settings.seed, step)


def _scripted(session: Session, runner: RolloutRunner, step: int) -> list[Example]:
    matchups = demonstration_matchups(session.games, step)
    played = runner.play(matchups, {}, SamplingOptions(1.0))
    turns = (turn for meta in played for turn in meta.turns if not turn.invalid)
    return list(filter(None, (make_example(t.request.prompt, t.response, 0.0) for t in turns)))


def _encode(line: Line, session: Session) -> list[Example]:
    """An example for each message of the assistant."""
    codec, limit, examples = session.codec, session.placement.rows.tokens, []
    for conversation in line.conversations:
        system, messages = conversation.system, conversation.messages
        for at in range(1, len(messages), 2):
            try:
                prompt = codec.encode_conversation(system, messages[:at])
            except UserError as error:
                raise UserError(f"{line.where} cannot be used. {error}") from error
            example = make_example(prompt, given_response(codec.encode_reply(messages[at])), 0.0)
            assert example
            if len(example.context) > limit:
                raise UserError(
                    f"{line.where} takes {len(example.context)} tokens, but a packed row holds"
                    f" {limit}. Shorten it, or raise learner.row_tokens."
                )
            examples.append(example)
    return examples


def _next_lines(lines: Sequence[list[Example]], count: int, seed: int, step: int) -> list[Example]:
    """The examples of the step's `count` lines. Each pass over them all has its own order."""

    @functools.cache
    def shuffled(epoch: int) -> list[list[Example]]:
        return random.Random(seeds.derive(seed, "warm start", epoch)).sample(lines, len(lines))

    places = (divmod(index, len(lines)) for index in range((step - 1) * count, step * count))
    return [example for epoch, at in places for example in shuffled(epoch)[at]]
