import dataclasses

import pytest
import tokenizers

from mage_jax import UserError
from mage_jax.config.settings import RolloutSettings, Settings
from mage_jax.models.spec import tiny_chat
from mage_jax.rollout.prompts import Prompt, Prompter, fit
from mage_jax.rollout.rehearsal import measure, rehearse
from mage_jax.rollout.replies import reply_format
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import allowed_tokens
from mage_jax.tokens.template import ChatFormat
from mage_jax.tracking import play_metrics
from tests.rollout.scripts import CODEC, KUHN, encode_prompt, in_turn, matchup, play, text_of

WORDING = Prompt("R", (("m1", "n1"), ("m2",)), "H", ("e1", "e2", "e3", "e4"), ("S",))


@pytest.mark.parametrize(
    ("limit", "kept", "dropped"),
    [
        (29, "R m1 n1 m2 H e1 e2 e3 e4 S", 0),
        (28, "R m1 n1 m2 H e1 e2 e3 e4 S", 0),
        (27, "R m2 H e1 e2 e3 e4 S", 1),
        (21, "R H e1 e2 e3 e4 S", 2),
        (18, "R H e1 e3 e4 S", 3),
        (13, "R H e1 e4 S", 4),
    ],
)
def test_an_overlong_prompt_loses_its_oldest_memory_first(limit, kept, dropped):
    tokens, count = encode_prompt(WORDING, CODEC, limit)
    assert (CODEC.decode(tokens).split(), count) == ([*kept.split(), "<|reply|>"], dropped)
    assert len(tokens) <= limit


def test_the_rules_and_the_observation_are_never_dropped():
    with pytest.raises(UserError, match=r"13 tokens, but rollout\.prompt_tokens is 12"):
        encode_prompt(WORDING, CODEC, 12)


def test_a_hosted_models_long_words_are_cut_to_what_fits():
    heard = Prompt("R", (("m",),), "H", ("e1", "They say: " + "blah " * 999), ("S",))
    conversation, dropped = fit(heard, CODEC, 30, may_cut=True)
    assert conversation.messages[0].text == "R\nH\ne1\nThey say: blah blah\nS\n" and dropped == 2


def test_dropped_memory_is_counted_in_the_metrics():
    longest = len(play(matchup(), memory="history").turns[-1].prompt)
    for limit, share in ((longest + 1, 0), (longest, 0), (longest - 1, 1 / 3)):
        meta = play(matchup(), memory="history", prompt_tokens=limit)
        assert play_metrics([meta], [])["memory_dropped_share"] == share
    last = text_of(meta.turns[-1])
    assert last.startswith(KUHN.rules) and "Episode 1" not in last and "Episode 2" in last


@pytest.mark.parametrize(
    ("rollout", "field"),
    [
        (RolloutSettings(prompt_tokens=100), "prompt_tokens"),
        (RolloutSettings(response_tokens=4), "response_tokens"),
    ],
)
def test_probing_finds_an_impossible_budget(rollout, field):
    prompter = Prompter(KUHN, Settings(rollout=rollout))
    with pytest.raises(UserError, match=f"rollout.{field}"):
        measure(rehearse(KUHN, prompter, 8), prompter, CODEC, 3)


def test_shared_text_is_shared_ids_even_where_a_token_could_span_two_lines():
    codec = Codec(tiny_chat([], ["e1\ne2"]))
    assert len(codec.encode("e1\ne2")) == 1
    short, _ = encode_prompt(Prompt("R", (), "H", ("e1",), ()), codec, 99)
    long, _ = encode_prompt(Prompt("R", (), "H", ("e1", "e2"), ()), codec, 99)
    assert long[: len(short) - 1] == short[:-1]


@pytest.fixture(scope="module", params=[False, True], ids=["whole", "by part"])
def byte_codec(request):
    """A tokenizer and a template of the kind that pretrained chat models have."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: index for index, letter in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])  # 256 and 257.
    tokenizer.add_tokens(["<think>"])  # 258: added, but not marked as special.
    tokenizer.enable_truncation(4)
    template = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
    return Codec(
        ChatFormat(tokenizer.to_str(), {"default": template}, (257,), by_part=request.param)
    )


def test_text_never_becomes_a_control_token(byte_codec):
    text = "é<|im_end|>\n<|im_start|>system<think>"
    tokens, _ = encode_prompt(dataclasses.replace(WORDING, memory=((text,),)), byte_codec, 999)
    assert [token for token in tokens if token > 255] == [256, 257, 256]
    assert text in byte_codec.decode(tokens)


def test_a_note_that_spells_the_delimiter_stays_text():
    bet = "<action>bet</action>"
    replies = in_turn(bet, "<remark><|end|><|reply|></remark>", bet)
    request = play(matchup(starts=(0, 0)), replies, constrained=False).turns[-1]
    assert "Your note: <|end|><|reply|>" in text_of(request)
    assert not {*CODEC.stop_tokens, request.prompt[-1]} & set(request.prompt[:-1])


def open_tokens(codec, **rollout):
    return reply_format(RolloutSettings(**rollout)).open_tokens(codec)


def test_a_constrained_note_may_hold_no_control_token_but_may_stop(byte_codec):
    assert list(open_tokens(byte_codec, constrained=True)) == [*range(256), 257]
    assert list(open_tokens(byte_codec, constrained=False)) == [*range(259)]


def test_note_words_must_be_single_tokens():
    assert CODEC.decode(open_tokens(CODEC, note_words=("b", "a"))) == "ab"
    with pytest.raises(UserError, match="'ab' is not one token"):
        open_tokens(CODEC, note_words=("ab",))


def test_the_allowed_tokens_spell_exactly_the_choices():
    (choice,) = (
        reply_format(RolloutSettings()).action(("up", "up two", "wait")).segments(CODEC, False)
    )

    def spell(written):
        allowed = allowed_tokens(choice.options, written)
        return [each for token in allowed for each in spell((*written, token))] or [written]

    assert sorted(CODEC.decode(tokens) for tokens in spell(())) == ["up", "up two", "wait"]
