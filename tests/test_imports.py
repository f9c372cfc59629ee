import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import mage_jax

PACKAGE = Path(mage_jax.__file__).parent
HEAVY = {"jax", "jaxlib", "flax", "optax", "orbax", "chex", "torch", "transformers"}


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
    """The package's own `__init__` is left out: it imports each name only on first use."""
    graph = {name_of(path): set(imported_by(path)) for path in PACKAGE.rglob("*.py")}
    return graph | {"mage_jax": set()}


def test_there_is_no_import_cycle(imports):
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("mage_jax.settings") < order.index("mage_jax.training")


@pytest.mark.parametrize("folder", ["games", "rollout"])
def test_games_and_the_rollout_import_no_jax_even_indirectly(imports, folder):
    reached = {name for name in imports if name.startswith(f"mage_jax.{folder}.")}
    while more := {each for name in reached for each in imports.get(name, ())} - reached:
        reached |= more
    assert "mage_jax.errors" in reached
    assert not HEAVY & {name.partition(".")[0] for name in reached}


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
    assert "mage_jax.cli.arguments" in loaded and not HEAVY & loaded


@pytest.mark.parametrize("name", mage_jax.__all__)
def test_every_public_name_exists_and_is_documented(name):
    assert getattr(mage_jax, name).__doc__
