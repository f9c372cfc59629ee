"""Spells the observations and actions of Gymnasium's spaces as text."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mage_jax.errors import UserError
from mage_jax.games.protocol import IllegalAction

_MOST_LISTED, _MOST_NUMBERS = 1024, 1024
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE)


def spell(value: Any) -> str:
    """An observation or an action, with four significant digits to a float."""
    if isinstance(value, np.ndarray | np.generic):
        if value.size > _MOST_NUMBERS:
            raise UserError(f"An observation of shape {value.shape} is too large to show as text.")
        value = value.tolist()
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {spell(part)}" for key, part in value.items())
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(spell, value))}]"
    return f"{value + 0:.4g}" if isinstance(value, float) else str(value)


@dataclasses.dataclass(frozen=True)
class ActionSpace:
    """How the actions of `space` are written.

    Attributes:
      listed: Each action by its text, or nothing if they are open.
      hint: Tells the model what to write.
    """

    space: Any
    listed: Mapping[str, Any]
    hint: str

    def parse(self, text: str) -> Any:
        """The action that is written `text`, or `IllegalAction`."""
        if self.listed:
            if text not in self.listed:
                raise IllegalAction(text)
            return self.listed[text]
        action: Any = text
        if self.space.shape is not None:
            numbers = np.array([float(each) for each in _NUMBER.findall(text)])
            whole = np.issubdtype(self.space.dtype, np.integer)
            if numbers.size != math.prod(self.space.shape) or (whole and any(numbers % 1)):
                raise IllegalAction(text)
            with np.errstate(all="ignore"):  # What overflows is then outside the space.
                action = numbers.reshape(self.space.shape).astype(self.space.dtype)
        if not self.space.contains(action):
            raise IllegalAction(text)
        return action


def describe(spaces: Any, space: Any, names: tuple[str, ...]) -> ActionSpace:
    """Lists the actions of a small discrete `space`, under `names` if there are any.

    Args:
      spaces: The module `gymnasium.spaces`.
    """
    if values := _every_action(spaces, space):
        if names and len(names) != len(values):
            raise UserError(f"The option actions has {len(names)} names for {len(values)} actions.")
        listed = dict(zip(names or map(spell, values), values, strict=True))
        return ActionSpace(space, listed, f"The actions are {', '.join(listed)}.")
    if isinstance(space, spaces.Text):
        described = ActionSpace(space, {}, "An action is text.")
    elif isinstance(space, spaces.Box):
        bounds = f"from {spell(space.low.ravel())} to {spell(space.high.ravel())}"
        described = ActionSpace(space, {}, f"An action is a list of numbers, {bounds}.")
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        described = ActionSpace(space, {}, f"An action is whole numbers in {space}.")
    else:
        raise UserError(f"Actions in {space} cannot be written as text. Flatten them in a wrapper.")
    try:
        return dataclasses.replace(
            described, listed={name: described.parse(name) for name in names}
        )
    except IllegalAction as error:
        raise UserError(f"The option actions has '{error}', which is not in {space}.") from None


def _every_action(spaces: Any, space: Any) -> list[Any]:
    """The actions of a discrete space, or none if it is not one or has too many."""
    if isinstance(space, spaces.Discrete) and space.n <= _MOST_LISTED:
        return list(range(space.start, space.start + space.n))
    if isinstance(space, spaces.MultiDiscrete):
        parts = list(map(range, space.start.ravel(), (space.start + space.nvec).ravel()))
    elif isinstance(space, spaces.MultiBinary):
        parts = [range(2)] * math.prod(space.shape)
    else:
        return []
    if math.prod(map(len, parts)) > _MOST_LISTED:
        return []
    return [np.array(each, space.dtype).reshape(space.shape) for each in itertools.product(*parts)]
