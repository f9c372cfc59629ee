"""Reads the wording of prompts from the TOML file that `prompts.file` names."""

import dataclasses
import tomllib

from mage_jax import paths
from mage_jax.config.checking import freeze
from mage_jax.config.sections.prompts import DEFAULT, PromptSettings
from mage_jax.errors import UserError, unknown

TEMPLATES = tuple(
    field.name for field in dataclasses.fields(PromptSettings) if "placeholders" in field.metadata
)


def with_file_read(prompts: PromptSettings) -> PromptSettings:
    """`prompts` with the file's wording in place of its name, so that a run does not need it."""
    if not prompts.file:
        return prompts
    try:
        written = tomllib.loads(paths.local(prompts.file).read_text(encoding="utf-8-sig"))
        for name in written.keys() - set(TEMPLATES):
            raise unknown("prompt", name, TEMPLATES)
        checked = freeze({"prompts": written}).prompts
    except (OSError, ValueError, UserError) as error:
        raise UserError(f"Cannot use the prompts in {prompts.file}: {error}") from error
    # A string of several lines ends with a line break, which is no part of the wording.
    wording = {name: getattr(checked, name).removesuffix("\n") for name in written}
    unset = {name: text for name, text in wording.items() if getattr(prompts, name) == DEFAULT}
    return dataclasses.replace(prompts, file="", **unset)
