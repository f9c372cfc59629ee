"""OpenAI's chat protocol over HTTP, as `serve` and `chat.base_url` both speak it. No JAX."""

import importlib.util

from mage_jax.errors import UserError


def require_server() -> None:
    """Raises `UserError` unless the web framework is installed."""
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise UserError("Serving needs an extra: pip install 'mage-jax[serve]'")
