"""Whole runs with a notepad."""

import statistics

import pytest

from tests.commands import Process, call, read_lines, train

CAFE = (
    "game.name=cafe",
    "population.opponents=",
    "rollout.memory=notepad",
    "rollout.note_tokens=2",
)


def cafe_tiny(workdir, *fields):
    flags = (f"--config.{field}" for field in fields)
    with Process(
        "train", "--config=cafe_tiny", f"--workdir={workdir}", *flags, env={"XLA_FLAGS": ""}
    ) as process:
        process.result().succeeded()
    return read_lines(workdir / "evaluations.jsonl")[-1]["rows"][2]


@pytest.mark.slow
def test_reward_alone_teaches_a_note_to_keep_an_old_fact(tmp_path):
    """A perfect memory of the last episode scores 5/8."""
    row = cafe_tiny(tmp_path)
    assert row["score"] - 4 * row["stderr"] > 5 / 8
    assert abs(row["control"] - 1 / 4) < 4 * row["control_stderr"]


@pytest.mark.slow
def test_without_credit_for_its_notes_it_keeps_none(tmp_path):
    assert cafe_tiny(tmp_path, "loss.on_reflections=false")["score"] < 5 / 8


@pytest.mark.slow
def test_a_writer_makes_a_frozen_player_score_more(tmp_path):
    """The player comes from a run that has learned to read notes, and not yet to write them."""
    reader = tmp_path / "reader"
    cafe_tiny(reader, "steps=80")
    fields = (f"model.source=run:{reader}", "warm_start.steps=0", "rollout.player=frozen")
    cafe_tiny(tmp_path / "run", *fields, "steps=100", "eval.every=100")
    before, after = (each["rows"] for each in read_lines(tmp_path / "run/evaluations.jsonl"))
    assert after[2]["score"] - before[2]["score"] > 4 * after[2]["stderr"]
    assert after[0]["score"] == before[0]["score"]  # With no note yet, the player is as it was.


def test_a_frozen_players_turns_are_not_trained_on_and_writer_and_reader_can_be_crossed(tmp_path):
    train(
        tmp_path, *CAFE, "rollout.player=frozen", "rollout.prompt_tokens=44", "steps=1"
    ).succeeded()
    (row,), lines = (
        read_lines(tmp_path / "metrics.jsonl"),
        read_lines(next(tmp_path.glob("transcripts/*"))),
    )
    assert {(t["kind"], t["by_agent"]) for line in lines for t in line["turns"]} == {
        ("play", False),
        ("reflect", True),
    }
    assert row["tokens/open"] > 0 and row["tokens/separate"] < row["tokens/prompt"] * 0.5
    evaluation = call("eval", f"--workdir={tmp_path}", "--crossed", "--json").json()
    crossed = {(each["writer"], each["reader"]): each["scores"] for each in evaluation["crossed"]}
    assert crossed["trained", "starting"][1]["score"] == evaluation["rows"][1]["score"]


@pytest.mark.slow
def test_ten_times_the_episodes_take_at_most_eleven_times_as_long_and_drop_nothing(tmp_path):
    def seconds(episodes):
        folder = tmp_path / str(episodes)
        cafe_tiny(
            folder,
            f"rollout.episodes={episodes}",
            "steps=9",
            "warm_start.steps=0",
            "eval.tasks=2",
            "rollout.groups=8",
        )
        rows = read_lines(folder / "metrics.jsonl")
        assert not any(row["memory_dropped_share"] for row in rows)
        return statistics.median(row["time/step"] for row in rows)

    short, long = seconds(20), seconds(200)
    print(f"A step takes {short:.2f} s and {long:.2f} s.")
    assert long <= 11 * short
