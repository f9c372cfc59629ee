"""The language models that a player can ask: each takes a conversation, and gives a reply.

A meta-episode is a coroutine. When it needs the sampler, an endpoint or anything else that is slow,
it hands that to whoever drives it, and is resumed with the answer. No event loop runs meanwhile, so
a game is free to start one of its own.
"""

import abc
import dataclasses
import re
import types
from collections.abc import Coroutine, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from mage_jax import seeds
from mage_jax.config.settings import ApiSettings
from mage_jax.errors import RunError, UserError
from mage_jax.messages import Conversation
from mage_jax.rollout.contestants import Contestant, Endpoint
from mage_jax.rollout.replies import NOTE, Form, read_tag, segments_of
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import Request, Response, Tokens

# How the chat templates of Qwen, Llama, DeepSeek, Gemma and Mistral mark their turns.
_TURN_MARK = re.compile(
    r"<[|｜][^<>\s]*>|<\w+\|>|<(?:start|end)_of_turn>|<(?:/?s|bos|eos)>|<</?SYS>>|\[/?INST\]"
)
_OUR_TAG = re.compile(r"<\s*/?\s*(?:action|remark|think)\s*>", re.IGNORECASE)
_HARMLESS = str.maketrans("<>[]", "‹›‹›")


@dataclasses.dataclass(frozen=True)
class ChatRequest:
    """Asks `model`, behind an endpoint, for the next reply."""

    model: str
    conversation: Conversation
    seed: int


@dataclasses.dataclass(frozen=True)
class ChatResponse:
    """The answer to a `ChatRequest`."""

    text: str
    cut_off: bool = False


T = TypeVar("T")
Awaited = Request | ChatRequest | Future
Playing = Coroutine[Awaited, Any, T]


@types.coroutine
def wait_for(awaited: Awaited) -> Generator[Awaited, Any, Any]:
    """Pauses until a request has its response, or a future its result, while others play on."""
    return (yield awaited)


@dataclasses.dataclass(frozen=True)
class Reply:
    """`answer` is the action or note that it holds, if any. For the rest, see `Turn`."""

    answer: str | None
    prompt: Tokens
    response: Response
    text: str | None = None


class Model(abc.ABC):
    """A language model, wherever it runs."""

    @abc.abstractmethod
    async def reply(self, conversation: Conversation, form: Form, seed: seeds.Seed) -> Reply:
        """The next reply of `conversation`, which is to have this `form`."""


@dataclasses.dataclass(frozen=True)
class SampledModel(Model):
    """The weights that the sampler knows as `policy`. Here messages become tokens."""

    policy: str
    codec: Codec
    prompt_tokens: int

    async def reply(self, conversation: Conversation, form: Form, seed: seeds.Seed) -> Reply:
        request = self.request(conversation, form, seed)
        response = await wait_for(request)
        thinking = self.codec.encode_prompt(conversation).thinking
        return Reply(form.read(response, self.codec, thinking), request.prompt, response)

    def request(self, conversation: Conversation, form: Form, seed: seeds.Seed) -> Request:
        """What the sampler is asked. Raises `UserError` if the prompt or the reply cannot fit."""
        prompt, thinking = self.codec.encode_prompt(conversation)
        if len(prompt) > self.prompt_tokens:
            raise UserError(
                f"The rules and one observation take {len(prompt)} tokens, but"
                f" rollout.prompt_tokens is {self.prompt_tokens}. Raise it, or if it is 0 in the"
                " config, any learner.row_tokens or sampler.cache_tokens that holds it down."
            )
        return Request(prompt, self.policy, seed, segments_of(form, self.codec, thinking))


@dataclasses.dataclass(frozen=True)
class HostedModel(Model):
    """The model `name` behind an endpoint. Nothing holds it to a form, so a reply can be invalid.

    Attributes:
      must_finish: Whether saying nothing, or running out of tokens first, is a failure and not an
        invalid turn. It is for any model but the agent, which would be paid or charged for it.
    """

    name: str
    api: ApiSettings
    must_finish: bool

    async def reply(self, conversation: Conversation, form: Form, seed: seeds.Seed) -> Reply:
        messages = tuple(
            dataclasses.replace(each, parts=(without_turn_marks(each.text),))
            for each in conversation.messages
        )
        conversation = dataclasses.replace(conversation, messages=messages)
        for attempt in range(self.api.retries + 1):
            response = await wait_for(ChatRequest(self.name, conversation, int(seed) + attempt))
            answer = form.read_text(response.text)
            if not (self.must_finish and _is_unfinished(response, form, answer)):
                return Reply(answer, (), Response(cut_off=response.cut_off), response.text)
        raise RunError(
            f"The model '{self.name}' ended before it answered, {attempt + 1} times in a"
            f" row. Raise api.max_tokens, which is {self.api.max_tokens}: a model that reasons can"
            " need many thousands."
        )


def model_of(
    contestant: Contestant, api: ApiSettings, codec: Codec, limit: int, must_finish: bool = True
) -> Model:
    """The model that `contestant` is. A sampled one takes prompts of up to `limit` tokens."""
    if isinstance(contestant, Endpoint):
        return HostedModel(contestant.model, api, must_finish)
    return SampledModel(contestant.name, codec, limit)


def _is_unfinished(response: ChatResponse, form: Form, answer: str | None) -> bool:
    if not response.cut_off:
        return not response.text.strip()
    if form.tag == NOTE:  # Even a sampled note may run to its limit.
        return not answer
    return answer not in form.options and read_tag(response.text, form.tag) is None


def without_turn_marks(text: str) -> str:
    """`text` with other brackets round whatever a tokenizer might take for a turn of the chat."""
    return _TURN_MARK.sub(lambda mark: mark[0].translate(_HARMLESS), text)


def as_message(text: str) -> str:
    """`text` as another seat may be shown it: with no turn of the chat and none of our tags."""
    return _OUR_TAG.sub(lambda tag: tag[0].translate(_HARMLESS), without_turn_marks(text))
