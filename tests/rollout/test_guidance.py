"""Under guidance, whatever the model writes ends in a tag that holds what it should."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from mage_jax import UserError
from mage_jax.rollout.replies import ACTION, NOTE, Bare, Guided
from mage_jax.sampling.jobs import Draft
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.requests import Free
from mage_jax.tokens.template import ChatFormat
from tests.rollout.scripts import CODEC

ACTIONS = ("up", "up two", "two")
PIECES = ["<", "action", "remark", ">", ">up", "</", ".</", "<action>", "x", " ", "\n"]


def make_codec(closing):
    pieces = dict.fromkeys(["?", *PIECES, *"uptwo/"])
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in pieces], 0))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_tokens(["<think>", "</think>", "<end>"])
    stops = (tokenizer.token_to_id("<end>"),)
    codec = Codec(ChatFormat(tokenizer.to_str(), {"default": closing}, stops, by_part=True))
    return codec, tokenizer.token_to_id


PLAIN, THINKING = make_codec(""), make_codec("<think>\n")


class Guidance:
    """The guided forms, for one model and limit."""

    def __init__(self, model, limit=40):
        self._how, self._limit = (model[0], model is THINKING), limit

    def ask_action(self, actions):
        return Guided(ACTION, self._limit, tuple(actions)).segments(*self._how)

    def read_action(self, response, actions):
        return Guided(ACTION, self._limit, actions).read(response, *self._how)

    def ask_note(self):
        return Guided(NOTE, self._limit).segments(*self._how)

    def read_note(self, response):
        return Guided(NOTE, self._limit).read(response, *self._how)


def write(model, segments, pieces, at_once=4, pick=0):
    """Offers `pieces` as a device would, some at a time, and then "x" for as long as it takes."""
    codec, token_of = model
    draft, waiting = Draft.begin(segments, codec, codec.stop_tokens), list(map(token_of, pieces))
    while segment := draft.segment:
        if isinstance(segment, Free):
            waiting += [token_of("x")] * at_once
            offer = waiting[: min(at_once, segment.limit - len(draft.response.tokens))]
            stop = codec.stop_tokens[0]
            offer = offer[: offer.index(stop) + 1] if stop in offer else offer
            draft = draft.extended(offer, [-1.0] * len(offer))
            del waiting[: len(draft.response.drawn[-1].tokens)]
        else:
            draft = draft.extended([draft.allowed[pick % len(draft.allowed)]], [-1.0])
    return draft.response


@pytest.mark.parametrize(
    ("model", "pieces", "reasoning"),
    [
        (PLAIN, ["x", "<", "action", ">up"], "x<action>"),
        (PLAIN, ["x", "<action>", "x"], "x<action>"),
        (PLAIN, ["x", "<", "<end>"], "x<<action>"),
        (PLAIN, ["<think>", "<action>", "</think>", "<action>"], "<think><action></think><action>"),
        (THINKING, ["<action>", "<end>"], "<action></think>\n\n<action>"),
        (THINKING, ["x", "</think>", "<", "action"], "x</think><action>"),
    ],
)
def test_reasoning_ends_with_the_tag_outside_any_thinking(model, pieces, reasoning):
    response = write(model, Guidance(model).ask_action(ACTIONS), pieces)
    assert model[0].decode(response.segment(0)) == reasoning and not response.cut_off


def test_reasoning_that_hits_its_limit_is_closed_and_still_gets_an_action():
    replies = Guidance(THINKING, limit=20)
    response = write(THINKING, replies.ask_action(ACTIONS), [])
    text = THINKING[0].decode(response.tokens)
    assert response.cut_off and text.lstrip("x") == "</think>\n\n<action>up</action>"


def test_a_stop_token_that_the_tag_replaces_is_still_trained_on():
    response = write(PLAIN, Guidance(PLAIN).ask_action(["up"]), ["x", "<end>"])
    assert [drawn.tokens for drawn in response.drawn] == [tuple(map(PLAIN[1], ["x", "<end>"]))]


def test_a_note_is_what_stands_between_its_tags():
    pieces = ["x", "<", "remark", " ", "action", ".</", "remark"]
    response = write(PLAIN, Guidance(PLAIN).ask_note(), pieces)
    assert Guidance(PLAIN).read_note(response) == "action."
    assert PLAIN[0].decode(response.tokens) == "x<remark> action.</remark>"


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.sampled_from([PLAIN, THINKING]),
    st.lists(st.sampled_from([*PIECES, "<think>", "</think>", "<end>"]), max_size=30),
    st.integers(16, 40),
    st.integers(0, 3),
)
def test_any_text_gives_a_legal_action_and_a_note_within_the_limit(model, pieces, limit, pick):
    replies = Guidance(model, limit)
    for segments in (replies.ask_action(ACTIONS), replies.ask_note()):
        response, singly = (write(model, segments, pieces, count, pick) for count in (5, 1))
        assert (response.tokens, response.ends) == (singly.tokens, singly.ends)
        assert len(response.tokens) <= limit
        assert response.tokens.index(model[0].stop_tokens[0]) == len(response.tokens) - 1
    assert model[0].decode(response.tokens).endswith("</remark>")
    response = write(model, replies.ask_action(ACTIONS), pieces, pick=pick)
    action = replies.read_action(response, ACTIONS)
    assert model[0].decode(response.tokens).endswith(f"<action>{action}</action>")


def test_a_limit_with_no_room_for_the_tag_is_refused():
    with pytest.raises(UserError, match=r"A guided action takes 15 tokens.*response_tokens is 9"):
        Guidance(PLAIN, limit=9).ask_action(ACTIONS)


def test_actions_that_the_tokenizer_cannot_tell_apart_are_refused():
    with pytest.raises(UserError, match=r"cannot tell the actions \['东', '西'\] apart"):
        Bare(ACTION, 9, ("东", "up", "西")).segments(CODEC, False)
