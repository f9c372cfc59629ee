"""The manual stays true to the code."""

import re
from pathlib import Path

import pytest

from mage_jax.runs import config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def table_row(name, field):
    default = field.default_factory()
    return f"| `{name}` | `{default!r}` | {field.metadata['doc']} |"


def test_the_configuration_page_has_every_field_with_its_default():
    page = (ROOT / "docs" / "configuration.md").read_text()
    listed = page.partition("## Fields")[2].splitlines()
    assert [line for line in listed if line.startswith("| `")] == [
        table_row(*each) for each in config.fields()
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_config_flags_lead_somewhere(page):
    text, known = page.read_text(), dict(config.fields())
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for name in re.findall(r"--config\.([a-z_.]+)=", text):
        assert name in known or name.startswith("game.options."), name
