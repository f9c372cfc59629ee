"""The examples on the page about writing a game, as one file that a config can name."""

import re
import tempfile
from pathlib import Path

from mage_jax.user_code import import_object

_PAGE = Path(__file__).parents[2] / "docs/your-own-game.md"
_FOLDER = tempfile.TemporaryDirectory()
FILE = Path(_FOLDER.name, "manual_examples.py")
_BLOCKS = re.findall(r"^```python\n(.*?)^```", _PAGE.read_text(), re.DOTALL | re.MULTILINE)
FILE.write_text("\n".join(block for block in _BLOCKS if "\nclass " in block))


def path(name):
    return f"{FILE}:{name}"


def example(name):
    return import_object(path(name))()
