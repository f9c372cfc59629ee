"""Rewrites the table of fields that ends configuration.md. Run it after changing a field."""

from pathlib import Path

from mage_jax.config.validation import fields

PAGE = Path(__file__).with_name("configuration.md")


def page_with_table() -> str:
    rows = (
        f"| `{name}` | `{field.default_factory()!r}` | {field.metadata['doc']} |\n"
        for name, field in fields()
    )
    before = PAGE.read_text().partition("## Fields")[0]
    return f"{before}## Fields\n\n| Field | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"


if __name__ == "__main__":
    PAGE.write_text(page_with_table())
