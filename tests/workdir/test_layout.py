import json

import pytest

from mage_jax import UserError
from mage_jax.config.inputs import override
from mage_jax.config.validation import default_config, freeze, to_config
from mage_jax.messages import Conversation
from mage_jax.models.architecture import KNOWN
from mage_jax.models.spec import ModelSpec
from mage_jax.session.settings import for_playing
from mage_jax.tokens.codec import Codec
from mage_jax.tokens.template import ChatFormat
from mage_jax.workdir import formats, logs, storage
from mage_jax.workdir.layout import Workdir
from tests.models.tokenizer_files import sentencepiece


def settings(changes=None):
    return freeze(override(default_config(), {"game.options.size": "(6, 6)"} | (changes or {})))


@pytest.fixture
def workdir(tmp_path):
    workdir = Workdir(tmp_path)
    workdir.write_settings(settings())
    return workdir


def test_the_stored_config_reads_back_equal(workdir):
    assert workdir.holds_run() and workdir.read_settings() == settings()
    assert workdir.check_resumable(settings()) == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("model.source", "other/model"),
        ("model.tiny.width", "128"),
        ("model.lora_rank", "4"),
        ("seed", "1"),
        ("game.name", "tictactoe"),
        ("game.options.size", "(7, 7)"),
        ("game.options.boxes", "3"),
    ],
)
def test_a_resume_with_another_model_or_game_names_the_field(workdir, name, text):
    with pytest.raises(UserError, match=f"another model or game: {name} was [^;]*$"):
        workdir.check_resumable(settings({name: text, "steps": "9"}))


def test_other_changes_are_allowed_and_described(workdir):
    changes = workdir.check_resumable(settings({"steps": "300", "mesh.tensor": "2"}))
    assert changes == ["steps was 150 and is now 300", "mesh.tensor was 1 and is now 2"]


@pytest.mark.parametrize("check", [Workdir.check_resumable, Workdir.check_same_model])
def test_constrained_decoding_may_not_change_where_it_switches_thinking(workdir, check):
    def store(tokens):
        chat = ChatFormat(json.dumps({"added_tokens": tokens}), {}, (0,))
        workdir.write_spec(ModelSpec(KNOWN[source["model.source"]], chat))

    source = {"model.source": "Qwen/Qwen3-4B"}
    workdir.write_settings(settings(source))
    free_text = settings(source | {"rollout.constrained": "false"})
    store([])
    check(workdir, free_text)
    store(["<think>"])
    with pytest.raises(UserError, match="is now False, which switches thinking"):
        check(workdir, free_text)


def test_any_config_plays_a_run_with_the_runs_own_seed(workdir):
    assert for_playing(to_config(settings({"seed": "7"})), workdir) == settings()


@pytest.mark.parametrize(
    ("location", "message"),
    [("file:///runs", "neither a plain path"), ("~no such user/run", "no known home folder")],
)
def test_a_mistyped_path_is_explained(location, message):
    with pytest.raises(UserError, match=message):
        Workdir(location)


@pytest.mark.parametrize("name", ["a\\b", "a[1]", "a*", "a?", "logs:", "a.__lock", "caf\udce9"])
def test_a_path_under_which_checkpoints_would_be_lost_is_refused(name, tmp_path, monkeypatch):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    with pytest.raises(UserError, match="Checkpoints cannot be stored under a path that holds"):
        Workdir("run")


@pytest.mark.parametrize("text", ["{1: 2}", "{'a.b': 1}", "[{1: 2}]"])
def test_an_option_that_would_not_read_back_is_refused(text):
    with pytest.raises(UserError, match="table must be keyed by text"):
        settings({"game.options.table": text})


def test_rewinding_leaves_a_users_own_files_among_the_transcripts(workdir):
    names = [logs.transcript_name(2, 0), "step_000003_copy.jsonl", "step_best.jsonl"]
    for name in (*names, logs.transcript_name(3, 0)):
        storage.write(workdir.transcripts / name, "")
    logs.rewind_transcripts(workdir.transcripts, 2)
    assert sorted(path.name for path in workdir.transcripts.iterdir()) == names


@pytest.mark.parametrize("file", ["config.json", "model.json"])
def test_a_newer_format_is_refused(workdir, file):
    (workdir.root / file).write_text('{"format": 3}')
    with pytest.raises(UserError, match=r"has format 3, but .* reads up to 2"):
        workdir.read_settings(), workdir.read_spec()


@pytest.mark.parametrize("leftover", [".lock", ".config.json.partial"])
def test_what_a_kill_at_the_very_start_leaves_is_an_empty_folder(tmp_path, leftover):
    (tmp_path / leftover).touch()
    assert not Workdir(tmp_path).holds_run()


def test_rewinding_drops_later_rows_and_a_half_written_one(workdir):
    workdir.metrics.write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"step": 4, "lo')
    assert logs.rewind(workdir.metrics, 2) == [{"step": 1}, {"step": 2}]
    assert workdir.metrics.read_text() == '{"step": 1}\n{"step": 2}\n'


def test_a_number_that_json_cannot_hold_is_written_as_null():
    line = logs.to_line({"loss": float("nan"), "kl": float("inf"), "step": 1})
    assert line == '{"loss": null, "kl": null, "step": 1}\n'


@pytest.mark.parametrize(("whole_text", "space"), [(True, " "), (False, "")])
def test_the_texts_that_format_1_stored_give_the_same_prompts_and_replies(whole_text, space):
    tokenizer = sentencepiece()
    tokenizer.add_tokens(["<table>"])
    chat = {"tokenizer": tokenizer.to_str(), "opening": "<user>", "closing": " [/INST]"}
    chat |= {"around_reply": [" [/INST] ", "<turn_end><user>"], "whole_text": whole_text}
    stored = formats.migrated({"chat": chat | {"stop_tokens": [1]}}, formats.MODEL_MIGRATIONS)
    codec = Codec(ChatFormat(**stored["chat"]))
    prompt = codec.encode_prompt(Conversation.asking("A <table>\n", "bet\n")).tokens
    assert (tokenizer.token_to_id("<table>") in prompt) == whole_text
    assert codec.reply_space == space and codec.decode(prompt).endswith("[/INST]")
