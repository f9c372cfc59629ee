"""The config's section about the wording of prompts."""

import dataclasses
from typing import Any

from mage_jax.config.sections.declaring import setting

DEFAULT = "{default}"


def _template(doc: str, *placeholders: str) -> Any:
    """A field whose text may hold these placeholders, and `{default}` for our own wording."""
    takes = ", ".join(f"`{{{name}}}`" for name in placeholders)
    return setting(DEFAULT, f"{doc} Takes {takes}.", placeholders=placeholders)


@dataclasses.dataclass(frozen=True)
class PromptSettings:
    system: str = _template("The system prompt; by default the chat template's own.", "rules")
    rules: str = _template("Opens the user message.", "rules")
    heading: str = _template("Opens each episode.", "episode")
    memory: str = _template("Shows the note of an earlier episode.", "note", "episode")
    action: str = _template("Asks for an action.", "actions", "episode")
    reflection: str = _template("Asks for a note.", "episode")
    retry: str = _template("Follows a reply without a legal action.", "actions")
    file: str = setting(
        "", "A TOML file with any of the fields above that the config leaves alone."
    )
    builder: str = setting(
        "", "A function that edits each prompt: `file.py:name` or `module:name`."
    )
