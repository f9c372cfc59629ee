import collections
import contextlib
import json
import os
import subprocess
import sys

import pytest

from mage_jax.config.settings import GameSettings, RolloutSettings, Settings
from mage_jax.errors import UserError
from mage_jax.games import alfworld
from mage_jax.games.alfworld import AlfWorld
from mage_jax.games.checks import check_game
from mage_jax.games.protocol import IllegalAction, Outcome
from mage_jax.rollout.contestants import NOBODY
from mage_jax.rollout.workers import GameWorkers
from tests.games.alfworld_helpers import (
    extract_real_games,
    needs_alfworld,
    planner_solution,
    write_game,
    write_tiny_games,
)
from tests.rollout import scripts

TAKE_THE_MUG = ["go to drawer 1", "open drawer 1", "take mug 1 from drawer 1"]
WIN = Outcome(reward=10, score=1, success=True)


@pytest.fixture(scope="module")
def real_games(tmp_path_factory):
    return extract_real_games(tmp_path_factory.mktemp("real"))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return AlfWorld(data=str(write_tiny_games(tmp_path_factory.mktemp("tiny"))))


def played(game, commands, seed=0, held_out=False):
    episode = game.start(seed, held_out)
    for command in commands:
        episode.play(command)
    episode.close()
    return episode


def test_the_filter_keeps_solvable_games_of_the_wanted_types(tmp_path):
    for task, solvable in [
        ("pick_and_place_simple-Mug-None-Desk-1", True),
        ("pick_and_place_simple-Mug-None-Desk-2", False),
        ("pick_and_place_simple-Mug-None-Desk-3", None),
        ("pick_and_place_simple-AppleSliced-None-Desk-4", True),
        ("pick_and_place_with_movable_recep-Pen-Mug-Desk-5", True),
        ("pick_cool_then_place_in_recep-Mug-None-Desk-6", True),
    ]:
        write_game(tmp_path / "train" / task / "trial_1", solvable=solvable)
    for task_types, expected in (alfworld.TASK_TYPES, {"1", "6"}), (["cool"], {"6"}):
        games = alfworld.find_games(tmp_path, "train", task_types)
        assert {file.parts[-3][-1] for file in games} == expected
    with pytest.raises(UserError, match=r"no solvable game for .*task_types=\('heat',\)"):
        alfworld.find_games(tmp_path, "train", ["heat"])
    with pytest.raises(UserError, match=r"has no split 'test'.* two of: train\."):
        alfworld.find_games(tmp_path, "test", ["cool"])


def test_the_filter_finds_the_standard_real_games(real_games):
    counts = {
        split: len(alfworld.find_games(real_games, split, alfworld.TASK_TYPES))
        for split in ("valid_seen", "valid_unseen")
    }
    assert counts == {"valid_seen": 140, "valid_unseen": 134}


def test_the_data_folder_is_found_or_asked_for(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    with pytest.raises(UserError, match="Run `alfworld-download`, or point"):
        alfworld.find_root("")
    root = tmp_path / "json_2.1.1"
    write_game(root / "train" / "task" / "trial_1")
    assert alfworld.find_root("") == alfworld.find_root(str(root)) == root


@pytest.mark.parametrize(
    ("content", "message"),
    [('{\n"grammar": "cut', "line 2, column 12: not valid JSON"), ("[]", "'pddl_domain'")],
)
def test_a_malformed_game_file_is_named(tmp_path, content, message):
    file = tmp_path / "game.tw-pddl"
    file.write_text(content)
    with pytest.raises(UserError, match=rf"game\.tw-pddl.*{message}"):
        alfworld.read_game(file)


@needs_alfworld
class TestTinyGames:
    def test_the_planner_wins_and_the_events_tell_the_story(self, tiny):
        episode = played(tiny, planner_solution(tiny, 0, True), held_out=True)
        assert episode.outcome(0) == WIN and episode.to_move() is None
        opening, *steps = episode.view(0).events
        assert opening.startswith("You are in the middle of a room.")
        assert opening.endswith("\nYour task is to: put the mug on the desk.")
        assert steps[1].startswith("> open drawer 1\n") and "you see a mug 1" in steps[1]
        assert steps[-1] == "The task is done."

    def test_only_admissible_commands_are_legal(self, tiny):
        episode = tiny.start(0, False)
        view = episode.view(0)
        assert view.situation == (
            "Admissible commands: go to desk 1, go to drawer 1, go to shelf 1, inventory, look"
        )
        with pytest.raises(IllegalAction):
            episode.play("take mug 1 from drawer 1")
        assert episode.view(0) == view and episode.outcome(0) == Outcome()

    def test_the_older_spelling_is_understood(self, tiny):
        commands = [*TAKE_THE_MUG, "go to shelf 1", "Put mug 1  in/on shelf 1"]
        assert played(tiny, commands).outcome(0) == WIN

    def test_the_anchor_is_the_situation_and_not_the_last_message(self, tiny):
        empty_handed, carrying, after_a_detour = (
            played(tiny, [*commands, "go to desk 1"]).view(0)
            for commands in ([], TAKE_THE_MUG, ["go to shelf 1", "look", "inventory"])
        )
        assert empty_handed.events[-1] == carrying.events[-1]
        assert after_a_detour.anchor == empty_handed.anchor != carrying.anchor

    def test_simulators_are_reused_but_never_shared(self, tmp_path, monkeypatch):
        made, original = [], alfworld.new_environment
        monkeypatch.setattr(
            alfworld, "new_environment", lambda **wanted: made.append(1) or original(**wanted)
        )
        game = AlfWorld(data=str(write_tiny_games(tmp_path)))
        fresh = played(game, []).view(0)
        played(game, TAKE_THE_MUG, held_out=True).close()  # Twice, which must not lend it twice.
        first, second = game.start(0, False), game.start(0, False)
        for command in TAKE_THE_MUG:
            assert second.view(0) == fresh
            first.play(command)
        second.play("inventory")
        assert "not carrying" in second.view(0).events[-1]
        assert len(made) == 2

    def test_one_split_cannot_serve_both_sides(self, tmp_path):
        with pytest.raises(UserError, match="Every game of 'train' is also in 'train'"):
            AlfWorld(data=str(write_tiny_games(tmp_path)), evaluation_split="train")

    @pytest.mark.parametrize("part", ["pddl_problem", "grammar"])
    def test_a_game_that_textworld_cannot_load_is_named(self, tmp_path, part):
        game = AlfWorld(data=str(write_tiny_games(tmp_path)))
        file = game.file(0, False)
        file.write_text(json.dumps(alfworld.read_game(file) | {part: "(define"}))
        with pytest.raises(UserError, match=r"TextWorld cannot load .*Shelf-1"):
            game.start(0, False)

    @pytest.mark.slow
    def test_playing_leaves_no_trace_and_imports_no_jax(self, tmp_path):
        script = (
            "import sys; from mage_jax.games.alfworld import AlfWorld\n"
            "AlfWorld(data=sys.argv[1]).start(0, False); print(sys.argv[0], 'jax' in sys.modules)"
        )
        environment = os.environ | {"HOME": str(tmp_path / "home")}
        environment.pop("ALFWORLD_DATA", None)
        command = [sys.executable, "-c", script, write_tiny_games(tmp_path)]
        assert subprocess.check_output(command, env=environment, text=True) == "-c False\n"
        assert not (tmp_path / "home").exists()

    @pytest.mark.slow
    def test_conformance(self, tmp_path):
        check_game(AlfWorld(data=str(write_tiny_games(tmp_path)), max_turns=2))


@needs_alfworld
def test_real_evaluation_games_are_all_reached_and_none_is_trained_on(real_games):
    game = AlfWorld(str(real_games), "valid_train", "valid_unseen", task_types=("cool", "pick_two"))
    training, held_out = ({game.file(seed, side) for seed in range(200)} for side in (False, True))
    kinds = collections.Counter(file.parts[-3].partition("-")[0] for file in held_out)
    assert kinds == {"pick_cool_then_place_in_recep": 21, "pick_two_obj_and_place": 17}
    assert {file.parts[-4] for file in training} == {"valid_train"}


@needs_alfworld
@pytest.mark.slow
@pytest.mark.parametrize("task_type", alfworld.TASK_TYPES)
@pytest.mark.parametrize("split", ["valid_seen", "valid_unseen"])
def test_the_planner_wins_real_games_through_the_game_host(real_games, split, task_type):
    options = {"data": str(real_games), "train_split": "valid_train", "evaluation_split": split}
    options["task_types"] = task_type
    commands = planner_solution(AlfWorld(**options), 0, True)
    # These files have the older spelling, so this sends the newer one.
    commands = [command.replace("put ", "move ").replace(" in/on ", " to ") for command in commands]
    answer = scripts.in_turn(*(f"<think>Next.</think><action>{c}</action>" for c in commands))
    rollout = RolloutSettings(constrained=False, prompt_tokens=16384)
    settings = Settings(game=GameSettings("alfworld", options), rollout=rollout)
    with contextlib.closing(GameWorkers(settings, scripts.CHAT, {True: 16384})) as hosts:
        sampler = scripts.Rounds(answer)
        (meta,) = hosts.play([scripts.matchup(NOBODY, (0,), held_out=True)], sampler)
    assert meta.outcomes == (WIN,)
    assert [turn.invalid for turn in meta.turns] == [False] * len(commands)
