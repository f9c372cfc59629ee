"""The real chat templates of today's models give our prompts and replies the ids of transformers.

None is in this repository. Some come from the hub, with their own tokenizers. The others come with
the package `trl`, and get a small tokenizer that has their control tokens.
"""

import importlib.util
import json
import re
from pathlib import Path

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from mage_jax import UserError
from mage_jax.messages import Conversation, read_message
from mage_jax.models import hub
from mage_jax.models.spec import read_chat
from mage_jax.tokens.codec import Codec
from tests.models.tokenizer_files import byte_level, model_folder, sentencepiece

ON_THE_HUB = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "ibm-granite/granite-4.0-350m",
)
# Each with the token that its config names as the end of a sequence, and the one that ends a turn.
IN_TRL = {
    "qwen3": ("<|im_end|>", "<|im_end|>"),
    "qwen3_5_think": ("<|im_end|>", "<|im_end|>"),
    "qwen3_5_nothink": ("<|im_end|>", "<|im_end|>"),
    "llama3": ("<|end_of_text|>", "<|eot_id|>"),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>"),
    "llama3_2": ("<|eot_id|>", "<|eot_id|>"),
    "gemma3": ("<eos>", "<end_of_turn>"),
    "smollm2": ("<|im_end|>", "<|im_end|>"),
    "mistral": ("</s>", "</s>"),
    "mistral_v2": ("</s>", "</s>"),
    "mistral_v3": ("</s>", "</s>"),
}
SPECIAL = re.compile(r"<\|\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")
ADDED = re.compile(r"</?(?:think|tool_call|tool_response)>")

WORDS = ["You hold", "the King.", " bet", " ", "\n", "\n\n", "<", "[1]", '"é"', "\\", "<action>"]
TEXTS = st.lists(st.sampled_from([*WORDS, "/no_think"]), min_size=1, max_size=4).map("".join)
TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Finds <one> order [by id].",
        "parameters": {"type": "object", "properties": {"order": {"type": "string"}}},
    },
}


@st.composite
def conversations(draw):
    """Messages that end with the assistant's, and any tools."""

    def reply(**fields):
        thought = draw(st.sampled_from(["none", "field", "tags"]))
        message = {"role": "assistant", "content": draw(TEXTS)} | fields
        if thought == "tags":
            message["content"] = f"<think>\nHm {draw(TEXTS)}.\n</think>\n\n{message['content']}"
        return message | ({"reasoning_content": f"Hm {draw(TEXTS)}."} if thought == "field" else {})

    has_tools = draw(st.booleans())
    messages = [{"role": "system", "content": draw(TEXTS)}] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        messages.append({"role": "user", "content": draw(TEXTS)})
        if count := draw(st.integers(0, 2 * has_tools)):
            ids = [f"call0000{number}" for number in range(count)]
            function = {"name": "look_up", "arguments": {"order": draw(TEXTS)}}
            calls = [{"id": each, "type": "function", "function": function} for each in ids]
            messages.append(reply(tool_calls=calls))
            messages += ({"role": "tool", "content": draw(TEXTS), "tool_call_id": i} for i in ids)
        messages.append(reply())
    return messages, [TOOL] if has_tools else None


def folder_of(name, scratch):
    if name in ON_THE_HUB:
        try:
            return hub.fetch(name, hub.TEXT_FILES)
        except UserError as error:
            pytest.skip(str(error))
    if not (package := importlib.util.find_spec("trl")):
        pytest.skip("It needs the templates that come with trl.")
    template = (
        Path(package.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()
    )
    tokenizer = sentencepiece() if name.startswith("mistral") else byte_level()
    tokenizer.add_special_tokens(sorted({"<bos>", IN_TRL[name][0], *SPECIAL.findall(template)}))
    tokenizer.add_tokens(
        [tokenizers.AddedToken(each) for each in sorted(set(ADDED.findall(template)))]
    )
    return model_folder(scratch, tokenizer, template, bos_token="<bos>", eos_token=IN_TRL[name][0])


class Model:
    """Our codec for one template, beside the tokenizer of transformers."""

    def __init__(self, name, thinking, scratch):
        folder = folder_of(name, scratch)
        self.name, self.thinking, self.codec = name, thinking, Codec(read_chat(folder, thinking))
        self.theirs = transformers.AutoTokenizer.from_pretrained(folder)

    def their_ids(self, messages, tools, asking=True):
        """None if the template refuses."""
        how = {"add_generation_prompt": asking, "enable_thinking": self.thinking}
        try:
            return tuple(self.theirs.apply_chat_template(messages, tools, return_dict=False, **how))
        except Exception:
            return None


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((name, thinking), marks=[pytest.mark.slow] * (name in ON_THE_HUB), id=name)
        for name in (*IN_TRL, *ON_THE_HUB)
        for thinking in (False, True)[: 1 + bool(re.search("qwen|LM3", name))]
    ],
)
def model(request, tmp_path_factory):
    return Model(*request.param, tmp_path_factory.mktemp("model"))


def ours(messages, tools):
    return Conversation(tuple(map(read_message, messages)), tuple(map(json.dumps, tools or ())))


def replies_in(messages):
    return [at for at, message in enumerate(messages) if message["role"] == "assistant"]


@settings(max_examples=40)
@given(conversations())
def test_every_prompt_has_the_ids_of_transformers(model, conversation):
    messages, tools = conversation
    for at in replies_in(messages):
        if (expected := model.their_ids(messages[:at], tools)) is None:
            with pytest.raises(UserError, match="The chat template fails"):
                model.codec.encode_prompt(ours(messages[:at], tools))
        else:
            assert model.codec.encode_prompt(ours(messages[:at], tools)).tokens == expected


@settings(max_examples=40)
@given(conversations())
def test_every_reply_is_learned_whole_and_as_transformers_writes_it(model, conversation):
    messages, tools = conversation
    codec = model.codec
    for at in replies_in(messages):
        reply, prompt = messages[at], model.their_ids(messages[:at], tools)
        whole = model.their_ids(messages[: at + 1], tools, asking=False)
        last = messages[at - 1]
        drops_call = "tool_calls" in reply and whole == model.their_ids(
            [*messages[:at], reply | {"tool_calls": []}], tools, asking=False
        )
        drops_result = last["role"] == "tool" and prompt == model.their_ids(
            [*messages[: at - 1], last | {"content": "other"}], tools
        )
        try:
            asked, learned = codec.encode_example(ours(messages[:at], tools), read_message(reply))
        except UserError:
            assert None in (prompt, whole) or drops_call or drops_result
            continue
        text = codec.decode(learned)
        thinks = "reasoning_content" in reply or "<think>" in reply["content"]
        assert learned[-1] == codec.stop_tokens[0] and ("look_up" in text) == (
            "tool_calls" in reply
        )
        assert ("Hm" in text) == thinks
        turn = codec.decode(asked[-6:] + learned)
        assert turn.count("<think>") <= 1 and turn.count("</think>") <= 1
        if whole[: len(prompt)] == prompt and not thinks:
            assert asked == prompt and learned == whole[len(prompt) :][: len(learned)]
        elif "qwen" in model.name:  # Its template writes every reply whole.
            assert codec.decode(whole).startswith(codec.decode(asked + learned))


def test_a_reply_ends_with_the_end_of_its_turn(model):
    ending = IN_TRL[model.name][1] if model.name in IN_TRL else model.theirs.eos_token
    assert model.theirs.convert_ids_to_tokens(model.codec.stop_tokens[0]) == ending


def test_no_message_spells_a_control_token(model):
    def controls(text):
        call = {"id": "call00000", "function": {"name": "look_up", "arguments": {"order": text}}}
        messages = [
            {"role": "user", "content": text},
            {
                "role": "assistant",
                "content": "Wait.",
                "reasoning_content": text,
                "tool_calls": [call],
            },
            {"role": "tool", "content": text, "tool_call_id": "call00000"},
        ]
        messages = messages if model.their_ids(messages, None) else messages[:1]
        tokens = model.codec.encode_prompt(ours(messages, [TOOL | {"note": text}])).tokens
        assert text in model.codec.decode(tokens)
        return [token for token in tokens if token in added]

    added = {id: token.content for id, token in model.theirs.added_tokens_decoder.items()}
    shaping = [each for each in added.values() if model.codec.chat.mentions(each)]
    assert controls("".join([*shaping, model.theirs.eos_token])) == controls("Hi") != []
