"""Reads a Hugging Face model's tokenizer, and what its chat template puts around messages."""

from pathlib import Path
from typing import Any

import jinja2

from mage_jax.errors import UserError
from mage_jax.models.hub import read_json
from mage_jax.tokens.chat import END_THINKING, START_THINKING, ChatFormat
from mage_jax.tokens.requests import Tokens

_MESSAGE = "MAGEJAXMESSAGE"


def read_chat(folder: Path, thinking: bool) -> ChatFormat:
    """The chat format of the model in `folder`, in or out of its thinking mode."""
    import transformers  # Slow to import, and the tiny model has no use for it.

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from error
    if not tokenizer.chat_template:
        raise UserError(f"The model in {folder} has no chat template. Use an instruct model.")

    def around(*roles: str) -> list[str]:
        """The template's text before, between and after messages with these roles."""
        messages = [{"role": role, "content": _MESSAGE} for role in roles]
        rendered = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=thinking
        )
        return str(rendered).split(_MESSAGE)

    def around_if_taken(*roles: str) -> list[str]:
        try:
            pieces = around(*roles)
        except jinja2.TemplateError:
            return []
        return pieces if len(pieces) == len(roles) + 1 else []

    try:
        pieces = around("user")
    except jinja2.TemplateError as error:
        raise UserError(
            f"The chat template in {folder} fails on a user message: {error}"
        ) from error
    if len(pieces) != 2:
        raise UserError(f"The chat template in {folder} leaves the user's message out.")
    opening, closing = pieces
    if not thinking and closing.rstrip().endswith(START_THINKING):  # It has no other mode.
        closing += f"\n{END_THINKING}\n\n"
    around_reply = tuple(around_if_taken("user", "assistant", "user")[1:3])
    return ChatFormat(
        tokenizer.backend_tokenizer.to_str(),
        opening,
        closing,
        _stop_tokens(folder, tokenizer, around_reply[-1] if around_reply else closing),
        around_system=tuple(around_if_taken("system", "user")[:2]),
        around_reply=around_reply,
    )


def _stop_tokens(folder: Path, tokenizer: Any, after_reply: str) -> Tokens:
    """Every id that ends a response, and first the one with which the template ends a turn."""
    stops = [tokenizer.eos_token_id]
    if (generation := folder / "generation_config.json").exists():
        listed = read_json(generation).get("eos_token_id")
        stops += listed if isinstance(listed, list) else [listed]
    stops = list(dict.fromkeys(stop for stop in stops if stop is not None))
    if not stops:
        raise UserError(f"The model in {folder} names no end-of-sequence token.")
    if beyond := [stop for stop in stops if stop not in range(len(tokenizer))]:
        raise UserError(
            f"{generation} names the end-of-sequence token {beyond[0]}, but the tokenizer has only"
            f" {len(tokenizer)} tokens."
        )
    ending = tokenizer.encode(after_reply, add_special_tokens=False)
    return tuple(
        sorted(stops, key=lambda stop: ending.index(stop) if stop in ending else len(ending))
    )
