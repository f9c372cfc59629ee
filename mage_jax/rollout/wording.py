"""Our own wording of the prompts, which a config's `{default}` stands for."""

import dataclasses
import re

from mage_jax.config.sections.prompts import DEFAULT, PromptSettings
from mage_jax.config.sections.rollout import RolloutSettings

_SAME_OPPONENT = "Your opponent stays the same in every episode."
_SAME_PLAYERS = "The other players stay the same in every episode."
_SAME_START = "Every episode has the same start."
_BARE_ACTION = "Reply with your action alone."
_TAGGED_ACTION = "Think if you need to, then give your action between <action> and </action>."
_LAST_WAS_INVALID = "Your last reply held no legal action, and used up a turn."
_BARE_NOTE = "Write a short note for your next episode."
_TAGGED_NOTE = (
    "That episode is over. Work out what it taught you and what to do differently, then write a"
    " note for your next episode between <remark> and </remark>."
)


def spelt_out(prompts: PromptSettings, rollout: RolloutSettings, seats: int) -> PromptSettings:
    """`prompts` with each `{default}` replaced by the wording for this protocol."""
    rules = ["{rules}"]
    if rollout.memory != "none" and seats > 1:
        rules.append(_SAME_OPPONENT if seats == 2 else _SAME_PLAYERS)
    if rollout.memory != "none" and not rollout.redeal:
        rules.append(_SAME_START)
    if rollout.constrained:
        rules.append(_BARE_ACTION)
    defaults = {
        "system": "",
        "rules": "\n".join(rules),
        "heading": "Episode {episode}:",
        "memory": "Your note: {note}",
        "action": "" if rollout.constrained else _TAGGED_ACTION,
        "reflection": _BARE_NOTE if rollout.constrained else _TAGGED_NOTE,
        "retry": _LAST_WAS_INVALID,
    }
    wording = {name: _fill(getattr(prompts, name), text) for name, text in defaults.items()}
    return dataclasses.replace(prompts, **wording)


def _fill(template: str, default: str) -> str:
    """Doubled braces are text, and are passed over."""
    marks = re.compile(r"\{\{|\}\}|" + re.escape(DEFAULT))
    return marks.sub(lambda mark: default if mark[0] == DEFAULT else mark[0], template)
