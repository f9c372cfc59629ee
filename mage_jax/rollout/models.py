"""The language models that a player can ask: each takes a conversation, and gives a reply.

A meta-episode is a coroutine. When it needs the sampler, an endpoint or anything else that is slow,
it hands that to whoever drives it, and is resumed with the answer. No event loop runs meanwhile, so
a game is free to start one of its own.
"""

import abc
import concurrent.futures
import contextlib
import dataclasses
import json
import re
import time
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from mage_jax import seeds
from mage_jax.config.settings import ApiSettings
from mage_jax.errors import PromptTooLong, RunError
from mage_jax.messages import Answer, Constraints, Conversation, ToolCall
from mage_jax.rollout.contestants import Contestant, Endpoint
from mage_jax.rollout.replies import NOTE, ChatForm, Form, read_tag, segments_of
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import Request, Response, SamplingOptions, Tokens

# How the chat templates of Qwen, Llama, DeepSeek, Gemma and Mistral mark their turns.
_TURN_MARK = re.compile(
    r"<[|｜][^<>\s]*>|<\w+\|>|<(?:start|end)_of_turn>|<(?:/?s|bos|eos)>|<</?SYS>>|\[/?INST\]"
)
_OUR_TAG = re.compile(r"<\s*/?\s*(?:action|remark|think)\s*>", re.IGNORECASE)
_HARMLESS = str.maketrans("<>[]", "‹›‹›")


@dataclasses.dataclass(frozen=True)
class ChatRequest:
    """Asks `model`, behind an endpoint, for the next reply. Any `options` replace the run's."""

    model: str
    conversation: Conversation
    seed: int
    constraints: Constraints = dataclasses.field(default_factory=Constraints)
    options: SamplingOptions | None = None


@dataclasses.dataclass(frozen=True)
class ChatResponse:
    """The answer to a `ChatRequest`."""

    text: str
    cut_off: bool = False
    calls: tuple[ToolCall, ...] = ()
    prompt_tokens: int = dataclasses.field(default=0, compare=False)
    reply_tokens: int = dataclasses.field(default=0, compare=False)


@dataclasses.dataclass(frozen=True)
class Pending:
    """Something slow, which is waited for until it is done or `time.monotonic()` is `deadline`."""

    future: Future
    deadline: float

    def is_over(self) -> bool:
        return self.future.done() or time.monotonic() >= self.deadline


T = TypeVar("T")
Awaited = Request | ChatRequest | Pending
Playing = Coroutine[Awaited, Any, T]


@types.coroutine
def wait_for(awaited: Awaited) -> Generator[Awaited, Any, Any]:
    """Pauses until a request has its response, or what is pending is over, while others play on."""
    return (yield awaited)


def drive(playing: Playing[T], respond: Callable[[Any], Any]) -> T:
    """The result of `playing` alone, for which `respond` answers each request."""
    response = None
    with contextlib.closing(playing):
        while True:
            try:
                awaited = playing.send(response)
            except StopIteration as stop:
                return stop.value
            if isinstance(awaited, Pending):
                concurrent.futures.wait([awaited.future], awaited.deadline - time.monotonic())
            response = None if isinstance(awaited, Pending) else respond(awaited)


@dataclasses.dataclass(frozen=True)
class Reply:
    """`answer` is what its form reads in it. For the rest, see `Turn`."""

    answer: Any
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
        prompt, thinking = self.codec.encode_prompt(conversation)
        form = form.within(self.prompt_tokens - len(prompt))
        request = self.request(conversation, form, seed)
        response = await form.draw(wait_for, request, self.codec, thinking)
        return Reply(form.read(response, self.codec, thinking), request.prompt, response)

    def request(self, conversation: Conversation, form: Form, seed: seeds.Seed) -> Request:
        """What the sampler is asked. Raises `UserError` if the prompt or the reply cannot fit."""
        prompt, thinking = self.codec.encode_prompt(conversation)
        if len(prompt) > self.prompt_tokens:
            raise PromptTooLong(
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
        constraints = form.constraints if isinstance(form, ChatForm) else Constraints()
        for attempt in range(self.api.retries + 1):
            request = ChatRequest(self.name, conversation, int(seed) + attempt, constraints)
            response = await wait_for(request)
            answer = form.read_text(response.text, response.calls)
            if not (self.must_finish and _is_unfinished(response, form, answer)):
                calls = (json.dumps(call.to_json()["function"]) for call in response.calls)
                text = "\n".join(filter(None, [response.text, *calls]))
                if isinstance(answer, Answer):
                    answer = answer._replace(
                        prompt_tokens=response.prompt_tokens, reply_tokens=response.reply_tokens
                    )
                return Reply(answer, (), Response(cut_off=response.cut_off), text)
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


def _is_unfinished(response: ChatResponse, form: Form, answer: Any) -> bool:
    if not response.cut_off:
        return not (response.text.strip() or response.calls)
    if form.tag == NOTE:  # Even a sampled note may run to its limit.
        return not answer
    if isinstance(form, ChatForm):
        return True
    return answer not in form.options and read_tag(response.text, form.tag) is None


def without_turn_marks(text: str) -> str:
    """`text` with other brackets round whatever a tokenizer might take for a turn of the chat."""
    return _TURN_MARK.sub(lambda mark: mark[0].translate(_HARMLESS), text)


def as_message(text: str) -> str:
    """`text` as another seat may be shown it: with no turn of the chat and none of our tags."""
    return _OUR_TAG.sub(lambda tag: tag[0].translate(_HARMLESS), without_turn_marks(text))
