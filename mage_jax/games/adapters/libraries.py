"""What the adapters share: a library's import, its global random state, its texts, and options."""

import contextlib
import hashlib
import importlib
import importlib.util
import itertools
import logging
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from mage_jax.errors import UserError
from mage_jax.games.protocol import plain

# What in a game's source gives it away, and what the game would then do.
_NETWORK_USES = {
    r"\bnltk\b|\bEnglishDictionary\b": "need a download of NLTK's word lists",
    r"\bload_dataset\b|\b(?:hf_hub|snapshot)_download\b": "download a data set",
    r"OpenRouter|\bta\.agents\b|\bimport openai\b|\bfrom openai\b": "call a hosted model as judge",
    r"\burlopen\b|\burlretrieve\b|\brequests\.(?:get|post)\b": "fetch something from the web",
}

SEEDS = 2**32  # NumPy's global generator takes no more.
SAMPLED_OPENINGS = 12  # How many to give `shared_passage`.


def import_library(module: str, extra: str) -> ModuleType:
    """The library, without the handler and level that GEM gives the root logger on import."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{error}. It is an extra: pip install 'mage-jax[{extra}]'") from error
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)


def check_offline(name: str, entry_point: object, allow_network: object) -> None:
    """Raises `UserError` if the game's module names a known way to the network, unless allowed.

    The module is read and not imported, because some start to download as they are imported.

    Args:
      entry_point: The game's class, or `module:Class`, as its library's registry has it.
    """
    if not isinstance(allow_network, bool):
        raise UserError(f"The option allow_network must be true or false: {allow_network!r}.")
    if allow_network:
        return
    named = entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
    source = _source(named.partition(":")[0])
    for sign, use in _NETWORK_USES.items():
        if re.search(sign, source):
            raise UserError(
                f"'{name}' would {use}. To let it, set --config.game.options.allow_network=true."
            )


def _source(module: str) -> str:
    """The text of `module`, found without importing the packages above it, or else nothing."""
    top, *below = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # A class of a script or a notebook.
        spec = None
    if spec is None:
        return ""
    stems = [Path(folder, *below) for folder in spec.submodule_search_locations or ()]
    files = [file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py"))]
    files += [Path(spec.origin)] if spec.origin and not below else []
    return next((file.read_text("utf-8", "replace") for file in files if file.is_file()), "")


class GlobalRandom:
    """One episode's own state of `random` and `numpy.random`.

    Code that draws from them only under `lent` replays from its seed, however many other episodes
    run between its steps.
    """

    def __init__(self, seed: int) -> None:
        self._python = random.Random(seed).getstate()
        self._numpy: Any = np.random.RandomState(seed % SEEDS).get_state()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Puts this state in place for the block, and the caller's back after it."""
        python, numpy = random.getstate(), np.random.get_state()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        try:
            yield
        finally:
            self._python, self._numpy = random.getstate(), np.random.get_state()
            random.setstate(python)
            np.random.set_state(numpy)


def shared_passage(openings: Sequence[str]) -> str:
    """The longest run of whole lines that is in every one of `openings`.

    These libraries explain the rules at the start of each episode. Moving what never changes to
    `Game.rules` keeps it out of the memory of every earlier episode.
    """
    lines, padded = openings[0].split("\n"), [f"\n{opening}\n" for opening in openings]
    longest = ""
    for start in range(len(lines)):
        for passage in itertools.accumulate(lines[start:], "{}\n{}".format):
            if not all(f"\n{passage}\n" in opening for opening in padded):
                break
            longest = max(longest, passage, key=len)
    return longest.strip("\n") if longest.strip() else ""


def without_passage(opening: str, passage: str) -> str:
    """What is left of `opening` for the episode's first event."""
    return f"\n{opening}\n".replace(f"\n{passage}\n", "\n", 1).strip("\n") if passage else opening


def anchor_of(events: Sequence[str], situation: str) -> str:
    """Equal only if all that the seat has seen is, since its last message may say very little."""
    return hashlib.blake2b(ascii((events, situation)).encode(), digest_size=8).hexdigest()


def read_actions(actions: object) -> tuple[str, ...]:
    """The option `actions`, which a flag gives as one string with commas."""
    listed = actions.split(",") if isinstance(actions, str) else actions
    if not isinstance(listed, tuple | list):
        raise UserError(f"The option actions must be a list: {actions!r}.")
    texts = tuple(str(action).strip() for action in listed)
    if len(set(map(plain, texts)) - {""}) < len(texts):
        raise UserError(f"The option actions has a blank or a repeat: {actions!r}.")
    return texts


def read_arguments(arguments: object) -> dict[str, Any]:
    """The option `arguments`, which go to the library's own `make`."""
    if not isinstance(arguments, Mapping | None):
        raise UserError(f"The option arguments must be a dictionary: {arguments!r}.")
    return dict(arguments or {})
