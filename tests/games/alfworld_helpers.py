"""ALFWorld games for tests, tiny or real, and the planner's solutions to them."""

import importlib.util
import json
import tarfile
from pathlib import Path

from mage_jax.games import alfworld
from tests.games.real_data import needs_extra, real_data

needs_alfworld = needs_extra("alfworld", "alfworld", "textworld", "fast_downward")

_PROBLEM = """
(define (problem tiny) (:domain alfred)
  (:objects
    agent1 - agent
    Mug_bar_1 - object
    MugType - otype
    Shelf_bar_1 Desk_bar_1 Drawer_bar_1 - receptacle
    ShelfType DeskType DrawerType - rtype
    loc_bar_0 loc_bar_1 loc_bar_2 loc_bar_3 - location)
  (:init
    (atLocation agent1 loc_bar_0)
    (receptacleType Shelf_bar_1 ShelfType) (receptacleAtLocation Shelf_bar_1 loc_bar_1)
    (receptacleType Desk_bar_1 DeskType) (receptacleAtLocation Desk_bar_1 loc_bar_2)
    (receptacleType Drawer_bar_1 DrawerType) (receptacleAtLocation Drawer_bar_1 loc_bar_3)
    (canContain ShelfType MugType) (canContain DeskType MugType) (canContain DrawerType MugType)
    (openable Drawer_bar_1)
    (objectType Mug_bar_1 MugType) (pickupable Mug_bar_1)
    (inReceptacle Mug_bar_1 Drawer_bar_1) (objectAtLocation Mug_bar_1 loc_bar_3))
  (:goal (and (inReceptacle Mug_bar_1 {goal}_bar_1))))
"""


def write_tiny_games(folder):
    """A mug in a drawer belongs on the shelf in training, and on the desk in evaluation."""
    package = Path(importlib.util.find_spec("alfworld").origin).parent / "data"
    grammar = (package / "alfred.twl2").read_text()
    for split, goal in ("train", "Shelf"), ("valid_seen", "Desk"):
        write_game(
            folder / split / f"pick_and_place_simple-Mug-None-{goal}-1" / "trial_1",
            pddl_domain=(package / "alfred.pddl").read_text(),
            grammar=grammar.replace("UNKNOWN GOAL", f"put the mug on the {goal.lower()}"),
            pddl_problem=_PROBLEM.format(goal=goal),
        )
    return folder


def write_game(trial, **fields):
    trial.mkdir(parents=True)
    game = {"pddl_domain": "", "grammar": "", "pddl_problem": "", "solvable": True} | fields
    (trial / "game.tw-pddl").write_text(json.dumps(game))


def extract_real_games(folder):
    """The splits valid_train, valid_seen and valid_unseen."""
    with tarfile.open(real_data("alfworld_games.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def planner_solution(game, seed, held_out):
    """The commands with which Fast Downward solves `game.start(seed, held_out)`."""
    environment = alfworld.new_environment(policy_commands=True)
    environment.load(alfworld.read_game(game.file(seed, held_out)))
    return list(environment.reset().policy_commands)
