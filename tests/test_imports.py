import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import mage_jax

PACKAGE = Path(mage_jax.__file__).parent
HEAVY = {"jax", "jaxlib", "flax", "optax", "orbax", "chex", "torch", "transformers"}

# A package imports only from lower floors. docs/architecture.md shows the same.
FLOORS = (
    {"errors"},
    {"paths", "seeds", "forest"},
    {"user_code", "messages"},
    {"config", "tokens", "tools"},
    {"games", "models", "web"},
    {"rollout", "sampling"},
    {"population", "credit"},
    {"learning", "scores"},
    {"devices", "workdir"},
    {"tracking"},
    {"session"},
    {"evaluation"},
    {"training", "agent", "league", "export", "plan", "report", "doctor", "sweep", "serving"},
    {"cli"},
    {"__main__"},
)


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def imported_by(path):
    """Every name that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import."
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    """The top `__init__` is left out, which only passes on public names of the modules below."""
    graph = {name_of(path): set(imported_by(path)) for path in PACKAGE.rglob("*.py")}
    return graph | {"mage_jax": set()}


def test_there_is_no_import_cycle(imports):
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("mage_jax.config.settings") < order.index("mage_jax.training")


def test_a_package_imports_only_from_lower_floors(imports):
    floor = {package: number for number, packages in enumerate(FLOORS) for package in packages}
    edges = {
        (module.split(".")[1], name.split(".")[1])
        for module, names in imports.items()
        for name in names
        if name.startswith("mage_jax.")
    }
    assert ("session", "workdir") in edges
    assert {(a, b) for a, b in edges if a != b and floor[a] <= floor[b]} == set()


def test_one_file_knows_how_contestants_are_spelt():
    prefix = re.compile(
        r"""["'](snapshot|run|model|api):["'{]|\("(snapshot|run|model|api)", ":","""
    )
    knowing = {path.name for path in PACKAGE.rglob("*.py") if prefix.search(path.read_text())}
    assert knowing == {"contestants.py"}


IMPORT_EVERYTHING = """
import copy, importlib, logging, os, sys
import fsspec.config, jax, orbax.checkpoint, transformers

def state():
    absl = logging.getLogger("absl").level
    return dict(os.environ), dict(jax.config.values), copy.deepcopy(fsspec.config.conf), absl

before = state()
for name in sys.argv[1:]:
    importlib.import_module(name)
assert state() == before
sys.modules["mage_jax.devices.startup"].start_up()
assert state() != before
"""


def test_importing_changes_no_global_state_and_starting_up_does(imports):
    needs_extra = ("mage_jax.games.alfworld", "mage_jax.games.webshop", "mage_jax.__main__")
    modules = [name for name in imports if not name.startswith(needs_extra)]
    subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING, *modules], check=True)


@pytest.mark.parametrize("folder", ["games", "rollout"])
def test_games_and_the_rollout_import_no_jax_even_indirectly(imports, folder):
    reached = {name for name in imports if name.startswith(f"mage_jax.{folder}.")}
    while more := {each for name in reached for each in imports.get(name, ())} - reached:
        reached |= more
    assert "mage_jax.errors" in reached
    assert not (HEAVY - {"transformers"}) & {name.partition(".")[0] for name in reached}


def test_the_package_never_imports_pytorch(imports):
    assert [name for name, names in imports.items() if "torch" in names] == []


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--help"], 0), (["train", "--help"], 0), (["train", "--workdir=w", "--config.stpes=1"], 2)],
)
def test_help_and_a_typo_are_answered_without_importing_jax(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "mage_jax", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert "mage_jax.cli.main" in loaded and not HEAVY & loaded


@pytest.mark.parametrize("name", mage_jax.__all__)
def test_every_public_name_exists_and_is_documented(name):
    assert getattr(mage_jax, name).__doc__
