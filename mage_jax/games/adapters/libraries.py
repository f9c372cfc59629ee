"""Imports another library, and refuses those of its games that would use the network."""

import importlib
import importlib.util
import logging
import re
from pathlib import Path
from types import ModuleType

from mage_jax.errors import UserError

# What in a game's source gives it away, and what the game would then do.
_NETWORK_USES = {
    r"\bnltk\b|\bEnglishDictionary\b": "need a download of NLTK's word lists",
    r"\bload_dataset\b|\b(?:hf_hub|snapshot)_download\b": "download a data set",
    r"OpenRouter|\bta\.agents\b|\bimport openai\b|\bfrom openai\b": "call a hosted model as judge",
    r"\burlopen\b|\burlretrieve\b|\brequests\.(?:get|post)\b": "fetch something from the web",
}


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
