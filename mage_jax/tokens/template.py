"""Runs a model's own chat template, in such a way that no message can spell a control token.

Every control token has a *mark*, such as the "<" of "<|im_end|>". Before the template sees a
message, each mark in it is replaced by a stand-in. So a mark in the result is the template's own.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mage_jax.errors import UserError
from mage_jax.messages import Conversation, Message
from mage_jax.tokens.requests import Tokens

START_THINKING, END_THINKING = "<think>", "</think>"
_OWN_TAGS = (START_THINKING, END_THINKING, "<tool_call>", "</tool_call>")
_THINKING = re.compile(rf"\A\s*(?:{START_THINKING})?(.*){END_THINKING}\s*", re.DOTALL)
_FIRST_STAND_IN = 0x20000  # Rare ideographs, which no filter of a template trims or escapes.


@dataclasses.dataclass(frozen=True)
class ChatFormat:
    """A tokenizer and its chat template, as a run stores them.

    Attributes:
      tokenizer: The contents of a `tokenizer.json`.
      templates: The Jinja source of the `default` template, and of any other by its name.
      stop_tokens: The ids that end a response; the first is the one that ends a turn.
      variables: What a template gets beside the messages: special tokens, and `enable_thinking`.
      by_part: Whether each part of a message is encoded alone, which is quicker. Otherwise a
        prompt is encoded as one text, as transformers does.
    """

    tokenizer: str = dataclasses.field(repr=False)
    templates: Mapping[str, str] = dataclasses.field(repr=False)
    stop_tokens: Tokens
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    by_part: bool = False

    def mentions(self, token: str) -> bool:
        """Whether a template can write `token`."""
        return any(token in template for template in self.templates.values())


class Mask(NamedTuple):
    """Characters that a conversation does not hold, each with a job.

    Attributes:
      stand_ins: One for each of `marks`.
      border: Stands round each part of a message that is encoded alone.
      pointer: Shows where the template has put something.
    """

    marks: str
    stand_ins: str
    border: str
    pointer: str

    @classmethod
    def unused_in(cls, text: str, marks: str) -> "Mask":
        used = () if text.isascii() else set(text)
        unused = (each for each in map(chr, itertools.count(_FIRST_STAND_IN)) if each not in used)
        border, pointer, *stand_ins = itertools.islice(unused, 2 + len(marks))
        return cls(marks, "".join(stand_ins), border, pointer)

    def hide(self, value: Any) -> Any:
        """`value`, which JSON can hold, with a stand-in for each mark in its texts."""
        if isinstance(value, str):
            for mark, stand_in in zip(self.marks, self.stand_ins, strict=True):
                value = value.replace(mark, stand_in)
        elif isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        elif isinstance(value, list):
            return [self.hide(item) for item in value]
        return value

    def show(self, text: str) -> str:
        """The inverse of `hide`."""
        for mark, stand_in in zip(self.marks, self.stand_ins, strict=True):
            text = text.replace(stand_in, mark)
        return text


class Template:
    """The chat template of `chat`, whose tokenizer has these `control_tokens`."""

    def __init__(self, chat: ChatFormat, control_tokens: Iterable[str] = ()) -> None:
        self._chat = chat
        self._marks = "".join(sorted(set(map(_mark, control_tokens))))

    def prompt(self, conversation: Conversation) -> tuple[str, Mask]:
        """The masked text that asks for the next reply."""
        mask = self._mask(conversation.messages, conversation.tools)
        messages = [self._hidden(each, mask, self._chat.by_part) for each in conversation.messages]
        return self._ask(messages, conversation.tools, mask), mask

    def example(self, conversation: Conversation, reply: Message) -> tuple[str, str, Mask]:
        """The masked texts of a prompt, and of `reply` as the model would go on to write it.

        The prompt need not be how the whole conversation starts: some templates move the system
        prompt, or drop earlier reasoning. So the reply is found by pointing at the message before.
        """
        tools, mask = (
            conversation.tools,
            self._mask((*conversation.messages, reply), conversation.tools),
        )
        messages = [self._hidden(each, mask, self._chat.by_part) for each in conversation.messages]
        answer = self._hidden(reply, mask, by_part=False)
        pointed = [
            *messages[:-1],
            messages[-1] | {"content": messages[-1]["content"] + mask.pointer},
        ]
        _, found, asked = self._ask(pointed, tools, mask).rpartition(mask.pointer)
        if not found:
            raise UserError(f"The chat template leaves out the {messages[-1]['role']}'s message.")
        answered = self._run([*pointed, answer], tools, mask, False).rpartition(mask.pointer)[2]
        heading, tag, block = asked.partition(START_THINKING)
        if not answered.startswith(heading.rstrip()):
            raise UserError("The chat template opens a reply otherwise than it asks for one.")
        written = answered.removeprefix(
            heading if answered.startswith(heading) else heading.rstrip()
        )
        for call in reply.tool_calls:
            if mask.hide(call.name) not in written:
                raise UserError("The chat template leaves out tool calls.")
        prompt = self._ask(messages, tools, mask)
        return *_with_one_block(prompt, tag + block, _with_reasoning(written, answer)), mask

    def around(self, *roles: str, asking: bool = True) -> list[str]:
        """The text before, between and after messages of these `roles`; none if it takes none."""
        mask = Mask.unused_in("", "")
        messages = [{"role": role, "content": mask.pointer} for role in roles]
        try:
            text = self._ask(messages, (), mask) if asking else self._run(messages, (), mask, False)
        except UserError:
            return []
        return text.split(mask.pointer) if text.count(mask.pointer) == len(roles) else []

    def _mask(self, messages: Sequence[Message], tools: Sequence[str]) -> Mask:
        texts = list(tools)
        for each in messages:
            texts += (*each.parts, each.reasoning, each.tool_call_id, each.name)
            texts += (call.name + call.arguments + call.id for call in each.tool_calls)
        return Mask.unused_in("".join(texts), self._marks)

    def _hidden(self, message: Message, mask: Mask, by_part: bool) -> dict[str, Any]:
        """The tags round a reply's reasoning and calls are the model's own, so they stay."""
        border = mask.border if by_part else ""
        text = mask.hide(border + (2 * border).join(message.parts) + border)
        for tag in _OWN_TAGS if message.role == "assistant" else ():
            text = text.replace(mask.hide(tag), tag)
        return mask.hide(message.to_json() | {"content": None}) | {"content": text}

    def _ask(self, messages: list[dict[str, Any]], tools: Sequence[str], mask: Mask) -> str:
        """With thinking off, a template that has no other mode gets its block closed."""
        text = self._run(messages, tools, mask, True)
        if self._chat.variables.get("enable_thinking") is False and opens_thinking(text):
            return f"{text}\n{END_THINKING}\n\n"
        return text

    def _run(
        self, messages: list[dict[str, Any]], tools: Sequence[str], mask: Mask, asking: bool
    ) -> str:
        from transformers.utils import chat_template_utils  # Slow to import.

        templates = self._chat.templates
        name = "tool_use" if tools and "tool_use" in templates else "default"
        try:
            rendered: Any = chat_template_utils.render_jinja_template(
                conversations=[messages],
                tools=[mask.hide(json.loads(tool)) for tool in tools] or None,
                chat_template=templates[name],
                add_generation_prompt=asking,
                **self._chat.variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            roles = ", ".join(message["role"] for message in messages)
            cause = mask.show(str(error))
            raise UserError(f"The chat template fails on [{roles:.80}]: {cause:.300}") from error
        (text,), _ = rendered
        return text


def opens_thinking(prompt: str) -> bool:
    """Whether the reply to `prompt` starts inside a think block."""
    return prompt.rstrip().endswith(START_THINKING)


def _mark(token: str) -> str:
    return next((each for each in token if not (each.isalnum() or each.isspace())), token[0])


def _with_reasoning(written: str, reply: Mapping[str, Any]) -> str:
    """Some templates know no reasoning, or drop even the last reply's. It is still learned."""
    in_text = _THINKING.match(reply["content"])
    reasoning = (reply.get("reasoning_content") or (in_text[1] if in_text else "")).strip()
    if reasoning in written:
        return written
    return f"{START_THINKING}\n{reasoning}\n{END_THINKING}\n\n{_THINKING.sub('', written)}"


def _with_one_block(prompt: str, block: str, written: str) -> tuple[str, str]:
    """A prompt that ends with `block`, and a reply that may have a think block too, with one."""
    rest = written.removeprefix(block)
    if rest.lstrip().startswith(START_THINKING):
        return prompt.removesuffix(block), rest
    if opens_thinking(block) and END_THINKING not in rest:
        return prompt, f"{END_THINKING}\n\n{rest}"
    return prompt, rest
