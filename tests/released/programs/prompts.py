"""A prompt builder of one's own. See docs/prompts.md."""

import dataclasses
from collections.abc import Sequence

from mage_jax import Prompt, View


def with_reminder(prompt: Prompt, kind: str, view: View, memory: Sequence) -> Prompt:
    """Repeats the newest note just before the model is asked to act."""
    if kind != "play" or not memory or not memory[-1].note:
        return prompt
    return dataclasses.replace(prompt, ending=(f"Remember: {memory[-1].note}", *prompt.ending))
