"""What a warm start learns from each kind of line, as text in a small model's own template."""

import json
import shutil
from pathlib import Path

import pytest
from etils import epath

from mage_jax import UserError
from mage_jax.models.spec import read_chat
from mage_jax.session.conversations import read_chat_file, read_transcripts
from mage_jax.tokens.codec import Codec
from mage_jax.workdir.layout import Workdir
from tests.models.tokenizer_files import byte_level, model_folder

PLAIN = (
    "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<turn_end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
# Like Qwen3's: the last reply always has a think block, which is empty with thinking off.
THINKER = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content.split('</think>')[-1] }}"
    "<turn_end>{% endfor %}{% if add_generation_prompt %}<assistant>"
    "{{ '' if enable_thinking else '<think></think>' }}{% endif %}"
)
# Like DeepSeek R1's: the prompt opens a think block, and no reply keeps its reasoning.
OPENER = PLAIN.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "<assistant>{% endif", "<assistant><think>\n{% endif"
)
# Like some of Mistral's: the system prompt goes with the user's message only while that is last.
MOVER = (
    "{% for m in messages if m.role != 'system' %}<{{ m.role }}>"
    "{{ messages[0].content if loop.last and m.role == 'user' and messages[1] }}"
    "{{ m.content }}<turn_end>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
ASKED = "<user>Go.<turn_end><assistant>"
CALL = {"name": "bet", "arguments": {"chips": 1}}
CALLED = json.dumps(CALL)
GO = {"role": "user", "content": "Go."}


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def learned(folder, row, template=PLAIN, thinking=True):
    tokenizer = byte_level()
    tokenizer.add_tokens(["<think>", "</think>"])
    codec = Codec(read_chat(model_folder(folder, tokenizer, template), thinking))
    (folder / "chat.jsonl").write_text(json.dumps(row))
    ((_, lessons),) = read_chat_file(epath.Path(folder / "chat.jsonl"))
    examples = [codec.encode_example(*lesson) for lesson in lessons]
    assert all(tokens[-1] == codec.stop_tokens[0] for _, tokens in examples)
    return [tuple(map(codec.decode, example)) for example in examples]


@pytest.mark.parametrize(
    "row",
    [
        [GO, reply("bet")],
        {"messages": [GO, reply("bet"), GO]},
        {"messages": [GO, reply([{"type": "text", "text": "b"}, {"type": "text", "text": "et"}])]},
        {"messages": [GO | {"tool_calls": None, "name": None}, reply("bet", weight=1.0)]},
        {"prompt": "Go.", "completion": "bet"},
        {"prompt": [GO], "completion": [reply("bet")]},
        {"conversations": [{"from": "human", "value": "Go."}, {"from": "gpt", "value": "bet"}]},
    ],
)
def test_every_form_of_a_conversation_teaches_the_same(tmp_path, row):
    assert learned(tmp_path, row) == [(ASKED, "bet")]


@pytest.mark.parametrize(
    "row",
    [
        [GO, reply("fold", weight=0), GO, reply("bet")],
        [GO, reply("fold", loss=False), GO, reply("bet")],
        {"prompt": [GO, reply("fold"), GO], "completion": "bet"},
    ],
)
def test_a_reply_with_the_weight_0_or_in_the_prompt_is_read_and_not_learned(tmp_path, row):
    assert learned(tmp_path, row) == [(f"{ASKED}fold<turn_end>{ASKED}", "bet")]


@pytest.mark.parametrize(
    "row",
    [
        {
            "tools": [{"name": "bet"}],
            "messages": [
                GO,
                reply(None, tool_calls=[{"function": CALL | {"arguments": '{"chips":1}'}}]),
                {"role": "tool", "content": "Done."},
                reply("I bet."),
            ],
        },
        {
            "tools": '[{"name": "bet"}]',
            "conversations": [
                {"from": "human", "value": "Go."},
                {"from": "function_call", "value": CALLED},
                {"from": "observation", "value": "Done."},
                {"from": "gpt", "value": "I bet."},
            ],
        },
    ],
)
def test_a_call_is_learned_and_its_result_is_read(tmp_path, row):
    first = '[{"name": "bet"}]' + ASKED
    second = f"{first}{CALLED}<turn_end><tool>Done.<turn_end><assistant>"
    assert learned(tmp_path, row) == [(first, CALLED), (second, "I bet.")]


@pytest.mark.parametrize("message", [{"role": "assistant"}, {"role": "assistant", "text": "bet"}])
def test_a_reply_without_content_is_refused_and_never_teaches_silence(tmp_path, message):
    with pytest.raises(UserError, match=r'Line 1 .* has "content" or "tool_calls"'):
        learned(tmp_path, [GO, message])


def test_a_system_prompt_and_functions_beside_the_messages_are_read(tmp_path):
    row = {"system": "Win.", "functions": [{"name": "bet"}], "messages": [GO, reply("bet")]}
    assert learned(tmp_path, row) == [('[{"name": "bet"}]<system>Win.<turn_end>' + ASKED, "bet")]


def test_a_call_that_the_template_would_leave_out_is_refused(tmp_path):
    with pytest.raises(UserError, match="leaves out tool calls"):
        learned(tmp_path, [GO, reply("", tool_calls=[CALL])], THINKER)


@pytest.mark.parametrize(
    ("template", "thinking", "message", "opened", "written"),
    [
        (THINKER, True, reply("bet", reasoning_content="Hm."), "", "<think>Hm.</think>bet"),
        (THINKER, False, reply("bet", reasoning="Hm."), "", "<think>Hm.</think>bet"),
        (THINKER, False, reply("<think>\n\n</think>bet"), "<think></think>", "bet"),
        (PLAIN, True, reply("bet", reasoning_content="Hm."), "", "<think>\nHm.\n</think>\n\nbet"),
        (OPENER, True, reply("<think>Hm.</think>bet"), "<think>\n", "Hm.\n</think>\n\nbet"),
        (OPENER, True, reply("bet"), "<think>\n", "</think>\n\nbet"),
        (OPENER, False, reply("bet"), "<think>\n\n</think>\n\n", "bet"),
    ],
    ids=range(7),
)
def test_reasoning_is_learned_in_one_block(tmp_path, template, thinking, message, opened, written):
    assert learned(tmp_path, [GO, message], template, thinking) == [(ASKED + opened, written)]


def test_each_prompt_has_the_system_prompt_where_the_template_puts_it(tmp_path):
    row = [{"role": "system", "content": "Win. "}, GO, reply("pass"), GO, reply("bet")]
    last = "<user>Win. Go.<turn_end><assistant>"
    assert learned(tmp_path, row, MOVER) == [
        (last, "pass"),
        (f"{ASKED}pass<turn_end>{last}", "bet"),
    ]


@pytest.mark.parametrize(
    ("run", "system"), [("league_run", ""), ("mixture_run", "You play cards.")]
)
@pytest.mark.parametrize("has_messages", [False, True], ids=["format 1", "format 2"])
def test_a_control_token_in_a_transcript_stays_text(tmp_path, run, system, has_messages):
    for name in ("config.json", "model.json"):
        shutil.copy(Path(__file__).with_name("released") / run / name, tmp_path)
    messages = [("system", system)] * bool(system) + [("user", "Your note: <|end|>.\n")]
    prompt = f"{system}<|end|>" * bool(system) + "Your note: <|end|>.\n<|reply|>"
    turn = {"prompt": prompt, "response": "bet", "penalty": 0}
    if has_messages:
        turn["messages"] = [{"role": role, "content": text} for role, text in messages]
    (tmp_path / "transcripts").mkdir()
    (tmp_path / "transcripts/step_1.jsonl").write_text(json.dumps({"turns": [turn]}))
    ((_, lessons),) = read_transcripts(Workdir(tmp_path))
    ((conversation, _),) = lessons
    assert [(each.role, each.text) for each in conversation.messages] == messages
