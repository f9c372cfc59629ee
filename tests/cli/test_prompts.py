"""The wording can be changed, is checked early, and is stored with the run."""

import json
from pathlib import Path

import pytest

from mage_jax.config.settings import PromptSettings
from tests.commands import SMALL, call, read_lines, train
from tests.rollout.scripts import KUHN, in_turn, matchup, play, text_of

EXAMPLE = f"{Path(__file__).parents[2]}/examples/prompts.py:with_reminder"
BET = "<action>bet</action>"


def last_prompt(note="n", **wording):
    replies = in_turn(BET, f"<remark>{note}</remark>", "oops", BET)
    rollout = {"constrained": False, "memory": "reflection"}
    meta = play(matchup(starts=(4, 4)), replies, prompts=PromptSettings(**wording), **rollout)
    return text_of(meta.turns[-1])


def printed(*flags):
    overrides = (f"--config.{flag}" for flag in ("rollout.prompt_tokens=128", *flags))
    return call("prompts", SMALL, *overrides)


def test_the_default_wording_is_that_of_the_first_release():
    assert last_prompt() == (
        f"{KUHN.rules}\nYour opponent stays the same in every episode.\nEpisode 1:\nYour note: n\n"
        "Episode 2:\nYou hold the King.\n"
        "Your last reply held no legal action, and used up a turn.\n"
        "Think if you need to, then give your action between <action> and </action>.\n<|reply|>"
    )


def test_every_part_can_be_reworded_and_braces_in_a_note_stay_text():
    prompt = last_prompt(
        note="{episode} {0} }",
        system="Be {{default}}. {rules}",
        rules="",
        heading="#{episode}",
        memory="{default} (after {episode})",
        retry="Only {actions}!",
        action="Act in {episode}.",
    )
    assert prompt == (
        f"Be {{default}}. {KUHN.rules}<|end|>#1\nYour note: {{episode}} {{0}} }} (after 1)\n#2\n"
        "You hold the King.\nOnly pass, bet!\nAct in 2.\n<|reply|>"
    )


def test_the_example_builder_edits_the_prompt():
    assert "You hold the King.\nRemember: n\nYour last" in last_prompt(builder=EXAMPLE)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        (
            "prompts.memory=Note: {notes}",
            "prompts.memory holds '{notes}', but its placeholders are",
        ),
        ("prompts.action={actions.__class__}", "holds '{actions.__class__}'"),
        ('prompts.system=Reply as {"a": 1}', "Write a brace that is only text twice"),
        ("prompts.rules={rules", "holds '{'"),
        ("prompts.file=/no/such.toml", "Cannot use the prompts in /no/such.toml"),
        ("prompts.builder=json:nothing", "there is no such function"),
        ("prompts.builder=builtins:print", "must return a mage_jax.Prompt, not None"),
        ("rollout.guided=true", "set rollout.constrained=false"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, flag, message):
    result = train(tmp_path / "run", flag)
    assert result.status == 2 and message in result.stderr and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ('acton = "x"', "Did you mean 'action'?"),
        ("action = 3", "prompts.action must be text"),
        ('action = "{x}"', "holds '{x}'"),
        ("action: x", "line 1"),
    ],
)
def test_a_mistake_in_a_file_names_the_file(tmp_path, contents, message):
    (tmp_path / "p.toml").write_text(contents)
    refusal = printed(f"prompts.file={tmp_path}/p.toml").refusal()
    assert "p.toml" in refusal and message in refusal


def test_a_run_keeps_its_wording_and_the_command_prints_the_prompts_of_training(tmp_path):
    file, run = tmp_path / "p.toml", tmp_path / "run"
    file.write_bytes('\ufeffheading = """\r\nHand {episode}é\r\n"""\r\nmemory = "no"\r\n'.encode())
    flags = (f"prompts.file={file}", "prompts.memory=Memo {note}", "prompts.system=Win.")
    train(run, *flags, "steps=1", "rollout.memory=history").succeeded()
    file.unlink()
    stored = json.loads((run / "prompts.json").read_text())["templates"]
    assert (stored["heading"], stored["memory"]) == ("Hand {episode}é", "Memo {note}")
    assert stored["reflection"] == "Write a short note for your next episode."

    call("eval", f"--workdir={run}", f"--transcripts={tmp_path}/games.jsonl").succeeded()
    used = {
        turn["prompt"] for meta in read_lines(tmp_path / "games.jsonl") for turn in meta["turns"]
    }
    shown = call("prompts", f"--workdir={run}").succeeded().stdout
    first = shown.partition("=====\n")[2].partition("\n-----")[0]
    assert first in used and first.startswith("Win.<|end|>") and "Hand 1é\n" in first

    call("export", f"--workdir={run}", f"--to={tmp_path}/model").succeeded()
    assert (tmp_path / "model/prompts.json").read_text() == (run / "prompts.json").read_text()
