"""A real pretrained model, against transformers."""

import numpy as np
import pytest

from mage_jax.config.settings import RolloutSettings, Settings
from mage_jax.errors import UserError
from mage_jax.games.kuhn import Kuhn
from mage_jax.messages import Conversation, Message, read_message
from mage_jax.models import hub
from mage_jax.models.spec import read_chat
from mage_jax.rollout.prompts import Prompter, Question
from mage_jax.rollout.records import Recollection
from mage_jax.tokens.codec import Codec
from tests.models.checkpoints import logits_of


@pytest.fixture(scope="module")
def folder():
    try:
        return hub.fetch("HuggingFaceTB/SmolLM2-135M-Instruct", hub.TEXT_FILES + hub.WEIGHT_FILES)
    except UserError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def templated(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return lambda text: tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=False
    )


@pytest.fixture(scope="module")
def codec(folder):
    return Codec(read_chat(folder, thinking=False))


def test_top_tokens_and_logprobs_match_transformers(folder, templated):
    torch = pytest.importorskip("torch")
    import transformers

    tokens = templated("You hold the king, and your opponent bets 1 chip. Do you call or fold?")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()
    ours = torch.tensor(logits_of(folder, tokens)).log_softmax(-1).numpy()
    np.testing.assert_array_equal(ours.argmax(-1), expected.argmax(-1))
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("constrained", [True, False])
def test_prompts_equal_the_chat_template(codec, templated, constrained):
    prompter, memory = (
        Prompter(Kuhn(), Settings(rollout=RolloutSettings(constrained=constrained))),
        (),
    )
    for start, note in enumerate(["They fold, so bet.", "Bluff 50% — café\nor not", "call"]):
        episode, wordings = Kuhn().start(start, held_out=False), []
        while (seat := episode.to_move()) is not None:
            wordings.append(
                prompter.word(Question("play", episode.view(seat)), prompter.new_memory(memory))
            )
            episode.play(episode.view(seat).actions[start % 2])
        wordings.append(
            prompter.word(Question("reflect", episode.view(0)), prompter.new_memory(memory))
        )
        for wording in wordings:
            text = "".join(block + "\n" for block in wording.blocks())
            assert list(codec.encode_prompt(wording.conversation()).tokens) == templated(text)
        memory += (Recollection(episode.view(0).events, note),)


def test_a_response_ends_at_the_chat_delimiter(codec):
    assert codec.stop_tokens == (2,)
    reply = Message("assistant", ("bet",))
    assert codec.encode_example(Conversation.asking("Bet?"), reply)[1][-1] == 2


def test_a_conversation_is_encoded_as_the_chat_template_does(folder, codec):
    import transformers

    texts = {"system": "Be brief.", "user": "Bet?", "assistant": "<action>bet</action>"}
    messages = [{"role": role, "content": texts[role]} for role in (*texts, "user")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    ours = codec.encode_prompt(Conversation(tuple(map(read_message, messages)))).tokens
    assert list(ours) == expected
