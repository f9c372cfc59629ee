"""Third parties' data and optional packages, for the tests that skip without them."""

import importlib.util
import os
from pathlib import Path

import pytest


def real_data(name):
    folder = os.environ.get("MAGE_JAX_TEST_DATA")
    if not folder:
        pytest.skip(f"Set MAGE_JAX_TEST_DATA to the folder that holds {name}.")
    path = Path(folder, name)
    assert path.exists(), f"MAGE_JAX_TEST_DATA is set, but {path} is missing."
    return path


def needs_extra(extra, *modules):
    """A mark that skips without importing, which for alfworld would create a folder."""
    missing = any(importlib.util.find_spec(module) is None for module in modules)
    return pytest.mark.skipif(missing, reason=f"Install the '{extra}' extra.")
