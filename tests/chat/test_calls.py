"""Real models' tool calls: read as transformers reads them, and held to their schemas."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mage_jax import UserError
from mage_jax.messages import Constraints
from mage_jax.rollout.models import SampledModel, drive
from mage_jax.rollout.replies import ACTION, ChatForm
from mage_jax.tokens.requests import Choice, Drawn, Response, given_response
from mage_jax.tools import find_fault
from tests.models.test_real_templates import Model, ours

GRANITE = "ibm-granite/granite-4.0-350m"
# The response template with which trl has transformers parse each. Granite's calls are Qwen3's.
PARSED_AS = {
    "qwen3": "qwen3_template",
    "qwen3_5_nothink": "qwen3_5_template",
    "llama3_1": "llama3_template",
    GRANITE: "qwen3_template",
}
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "urgent": {"type": "boolean"},
    "colour": {"type": "string", "enum": ["red", "blue"]},
    "sizes": {"type": "array", "items": {"type": "integer"}, "maxItems": 2},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does it.",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": required},
        },
    }
    for name, required in (("order", ["count"]), ("order_more", ["colour", "urgent"]))
]
QUESTION = [{"role": "user", "content": "Go."}]
CONVERSATION = ours(QUESTION, TOOLS)
ARGUMENTS = st.fixed_dictionaries(
    {"count": st.integers(-5, 999)},
    optional={
        "text": st.sampled_from(["7", "true", 'a "b"', "é\\", "two\nlines", "{x}"]),
        "urgent": st.booleans(),
        "sizes": st.lists(st.integers(0, 9), max_size=2),
    },
)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name == GRANITE)) for name in PARSED_AS],
)
def model(request, tmp_path_factory):
    return Model(request.param, False, tmp_path_factory.mktemp("model"))


def written(model, *arguments):
    """The tokens of a reply with these calls, as the model's template writes it."""
    calls = [{"function": {"name": "order", "arguments": each}} for each in arguments]
    reply = ours([{"role": "assistant", "tool_calls": calls}], None).messages[0]
    return model.codec.encode_example(CONVERSATION, reply)


@settings(max_examples=25)
@given(st.lists(ARGUMENTS, min_size=1, max_size=2))
def test_calls_are_read_as_they_were_written_and_as_transformers_reads_them(model, arguments):
    templates = pytest.importorskip("trl.chat_template_utils")
    arguments = arguments[: 1 if "llama" in model.name else 2]
    prompt, tokens = written(model, *arguments)
    form = ChatForm(ACTION, 999, tools=CONVERSATION.tools)
    answer = form.read(given_response(tokens), model.codec, False)
    read = [call.to_json()["function"] for call in answer.message.tool_calls]
    assert read == [{"name": "order", "arguments": each} for each in arguments]
    assert (answer.message.text, answer.fault) == ("", "")
    theirs = model.theirs.parse_response(
        model.theirs.decode(tokens),
        getattr(templates, PARSED_AS[model.name]),
        prefix="",
        tools=TOOLS,
    )
    assert read == [call["function"] for call in theirs["tool_calls"]]
    assert prompt == model.their_ids(QUESTION, TOOLS)


def guided(model, sampler, required=()):
    form = ChatForm(ACTION, 400, (), CONVERSATION.tools, True, Constraints(required=required))
    return drive(SampledModel("agent", model.codec, 9999).reply(CONVERSATION, form, 1), sampler)


def babbler(codec, seed):
    """A model that knows nothing, and stops now and then."""
    rng, tokens = random.Random(seed), codec.text_tokens()

    def sample(request):
        (segment,) = request.segments
        if isinstance(segment, Choice):
            (token,), allowed = rng.choice(segment.options), sum(segment.options, ())
            return Response((token,), (Drawn(0, (token,), (0.0,), allowed),), (1,))
        return given_response(
            (*rng.sample(tokens, min(2, segment.limit - 1)), codec.stop_tokens[0])
        )

    return sample


@pytest.mark.parametrize("seed", range(6))
def test_under_guidance_even_babble_calls_the_required_tool_and_fits_its_schema(model, seed):
    name = TOOLS[seed % 2]["function"]["name"]
    reply = guided(model, babbler(model.codec, seed), required=(name,))
    call = reply.answer.message.tool_calls[0]
    assert call.name == name and not find_fault(call, CONVERSATION.tools)
    for drawn in reply.response.drawn:  # All but a rejected last one are the reply's own tokens.
        kept = reply.response.tokens[drawn.start :][: len(drawn.tokens) - 1]
        assert kept == drawn.tokens[:-1]


def test_a_good_call_costs_guidance_one_request_and_is_unchanged(model):
    _, tokens = written(model, {"text": "a b", "count": 12})
    asked = []
    reply = guided(model, lambda request: asked.append(request) or given_response(tokens))
    assert reply.response == given_response(tokens) and len(asked) == 1
    assert json.loads(reply.answer.message.tool_calls[0].arguments)["count"] == 12


def test_a_model_whose_template_knows_no_tools_is_refused(tmp_path):
    with pytest.raises(UserError, match="cannot call tools"):
        guided(Model("gemma3", False, tmp_path), None)
