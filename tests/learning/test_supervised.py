"""The warm start's loss is the one that PyTorch computes for the same conversations."""

import json

import pytest

from tests.commands import call, read_lines, train

torch = pytest.importorskip("torch")

CONVERSATIONS = [
    [("user", "You hold the King."), ("assistant", "<action>bet</action>")],
    [("user", "You hold the King."), ("assistant", "pass"), ("user", "Why?"), ("assistant", "é")],
    [("system", "Win."), ("user", "You hold the Jack."), ("assistant", "pass")],
]


@pytest.mark.slow
def test_the_first_loss_and_gradient_equal_pytorchs(tmp_path):
    import transformers

    train(tmp_path / "source", "steps=1").succeeded()
    call("export", f"--workdir={tmp_path}/source", f"--to={tmp_path}/model").succeeded()
    chats = [[{"role": role, "content": text} for role, text in each] for each in CONVERSATIONS]
    (tmp_path / "chats.jsonl").write_text(
        "".join(json.dumps({"messages": c}) + "\n" for c in chats)
    )
    warm_start = ("steps=1", "batch=3", f"source={tmp_path}/chats.jsonl")
    flags = (f"model.source={tmp_path}/model", *(f"warm_start.{flag}" for flag in warm_start))
    train(tmp_path / "run", *flags, "steps=1").succeeded()
    (ours,) = read_lines(tmp_path / "run/warm_start.jsonl")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    losses = []
    for chat, at in [(chats[0], 1), (chats[1], 1), (chats[1], 3), (chats[2], 2)]:
        prompt = tokenizer.apply_chat_template(
            chat[:at], add_generation_prompt=True, return_dict=False
        )
        tokens = torch.tensor(tokenizer.apply_chat_template(chat[: at + 1], return_dict=False))
        # The output matrix is padded with rows that stand for no token.
        logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1, : len(tokenizer)]
        losses.append(
            torch.nn.functional.cross_entropy(logits, tokens[len(prompt) :], reduction="none")
        )
    loss = torch.cat(losses).mean()
    loss.backward()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    assert ours["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert ours["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
