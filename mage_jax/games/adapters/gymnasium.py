"""Any environment of Gymnasium or GEM, by its id. Both have one seat, `reset` and `step`."""

import abc
import contextlib
import copy
import dataclasses
import importlib
import itertools
import math
import random
import re
import reprlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mage_jax.errors import UserError, origin, unknown
from mage_jax.games import tasks
from mage_jax.games.adapters import libraries, masks
from mage_jax.games.adapters.libraries import SEEDS, GlobalRandom, check_offline, import_library
from mage_jax.games.protocol import Episode, Game, IllegalAction, Outcome, View

_GEM_FAMILIES = ("game:", "rg:", "math:", "code:", "qa:", "logic:", "eval:")
_GEM_END = "<｜TERMINAL_STATE｜>"
_DEFAULT_TURNS = 100
_MOST_LISTED, _MOST_NUMBERS = 1024, 1024
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE)


class GymnasiumGame(Game):
    """Reward and score are the sum of the environment's rewards.

    Args:
      name: An id of Gymnasium, such as `FrozenLake-v1` or `my_package:Maze-v0`, or of GEM, such as
        `game:GuessTheNumber-v0-easy`.
      rules: Opens every prompt. By default it only names the environment and its actions.
      actions: Names for discrete actions, in order, or a fixed list in place of open ones.
      arguments: Keyword arguments of the library's `make`.
      max_turns: The turns in an episode. By default the environment's own limit, or else 100.
      allow_network: Whether to load an environment that downloads something.
    """

    def __init__(
        self,
        name: str,
        rules: str = "",
        actions: Sequence[str] = (),
        arguments: Mapping[str, Any] | None = None,
        max_turns: int | None = None,
        allow_network: bool = False,
    ) -> None:
        name, gem = str(name), sys.modules.get("gem.envs.registration")
        is_gem = name.startswith(_GEM_FAMILIES) or (gem and name in gem.ENV_REGISTRY)
        listed, arguments = libraries.read_actions(actions), libraries.read_arguments(arguments)
        try:
            self._kind = (_Gem if is_gem else _Gymnasium)(name, arguments, listed, allow_network)
            self.start(0, False).close()
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"Cannot start '{name}'. {origin(error)}") from error
        self.rules = "\n".join(filter(None, [str(rules) or self._kind.title, self._kind.hint]))
        limit = self._kind.turns if max_turns is None else max_turns
        self.max_turns = tasks.read_count("max_turns", limit)

    def start(self, seed: int, held_out: bool) -> Episode:
        return _Episode(self._kind, seed % SEEDS)


class _Kind(abc.ABC):
    """What differs between the two libraries.

    Attributes:
      title, hint: Name the environment, and say how to act in it.
      solved: The total reward that counts as success.
      judges_any_text: Whether the environment has its own rule for a reply with no action.
    """

    title: str
    hint: str
    turns: int
    solved = 1.0
    judges_any_text = False
    _library: Any
    _name: str
    _arguments: dict[str, Any]

    def make(self) -> Any:
        """A new environment."""
        return self._library.make(self._name, **copy.deepcopy(self._arguments))

    @abc.abstractmethod
    def parse(self, text: str) -> Any:
        """What `step` takes for `text`, or `IllegalAction`."""

    @abc.abstractmethod
    def view(self, events: tuple[str, ...], observation: Any, info: Mapping[str, Any]) -> View:
        """The view after `events`, which do not yet hold `observation`."""

    @abc.abstractmethod
    def sample(self, env: Any, seed: int) -> str | None:
        """The text of a random open action, if the environment offers one."""

    def masked(self, env: Any, info: Mapping[str, Any]) -> "_Kind":
        """The same with only the actions that `env` allows in this turn."""
        return self


class _Gymnasium(_Kind):
    def __init__(
        self, name: str, arguments: dict[str, Any], names: tuple[str, ...], allow_network: bool
    ) -> None:
        self._library = import_library("gymnasium", "gymnasium")
        module, _, self._name = name.rpartition(":")
        if module:  # Importing it registers its environments.
            importlib.import_module(module)
        if self._name not in self._library.registry:
            raise unknown("Gymnasium environment", self._name, self._library.registry)
        check_offline(name, self._library.registry[self._name].entry_point, allow_network)
        self._arguments = {"disable_env_checker": True} | arguments
        with contextlib.closing(self.make()) as env:
            self._actions = describe_actions(self._library.spaces, env.action_space, names)
            self.turns = env.spec.max_episode_steps or _DEFAULT_TURNS
            if env.spec.reward_threshold is not None:
                self.solved = env.spec.reward_threshold
        self.title = f"The task is {self._name}. Collect as much reward as you can."
        self.hint = self._actions.hint

    def parse(self, text: str) -> Any:
        return copy.copy(self._actions.parse(text))

    def view(self, events: tuple[str, ...], observation: Any, info: Mapping[str, Any]) -> View:
        seen, actions = as_text(observation), tuple(self._actions.listed)
        events += (seen if isinstance(observation, str) else f"You see {seen}.",)
        anchor = libraries.anchor_of(events, "") if isinstance(observation, str) else seen
        return View(events, "", actions, anchor)

    def sample(self, env: Any, seed: int) -> str | None:
        space = copy.deepcopy(self._actions.space)
        if self._actions.allowed:
            numbers = list(map(random.Random(seed).choice, self._actions.allowed))
            return as_text(np.reshape(numbers, space.shape))
        space.seed(seed)
        return as_text(space.sample())

    def masked(self, env: Any, info: Mapping[str, Any]) -> _Kind:
        method = env.has_wrapper_attr("action_masks") and env.get_wrapper_attr("action_masks")
        mask = method() if callable(method) else info.get("action_mask")
        if mask is None:
            return self
        kind = copy.copy(self)
        kind._actions = self._actions.masked(self._library.spaces, mask, callable(method))
        return kind


class _Gem(_Kind):
    judges_any_text = True

    def __init__(
        self, name: str, arguments: dict[str, Any], actions: tuple[str, ...], allow_network: bool
    ) -> None:
        self._library = import_library("gem", "gem")
        registry = self._library.envs.registration.ENV_REGISTRY
        if name not in registry:
            raise unknown("GEM environment", name, registry)
        check_offline(name, registry[name].entry_point, allow_network)
        self._name, self._arguments, self._actions = name, arguments, actions
        with GlobalRandom(0).lent():
            env = self.make()
            openings = [str(env.reset(seed)[0]) for seed in range(libraries.SAMPLED_OPENINGS)]
        self.title = f"The task is {name}."
        self.hint = libraries.shared_passage(openings)
        self.turns = max(getattr(env, "max_turns", None) or 0, _DEFAULT_TURNS)

    def parse(self, text: str) -> str:
        return text if "\\boxed" in text or not text else f"\\boxed{{{text}}}"

    def view(self, events: tuple[str, ...], observation: Any, info: Mapping[str, Any]) -> View:
        text = str(observation).replace(_GEM_END, "").strip("\n")
        text = text if events else libraries.without_passage(text, self.hint)
        events += (text,) if text else ()
        situation = str(info.get("suffix", "")).strip("\n")
        return View(events, situation, self._actions, libraries.anchor_of(events, situation))

    def sample(self, env: Any, seed: int) -> str | None:
        with GlobalRandom(seed).lent(), contextlib.suppress(NotImplementedError):
            return str(env.sample_random_action())
        return None


class _Episode(Episode):
    def __init__(self, kind: _Kind, seed: int) -> None:
        self._kind, self._chance = kind, GlobalRandom(seed)
        with self._chance.lent():
            self._env = kind.make()
            observation, info = self._env.reset(seed=seed)
            self._turn = kind.masked(self._env, info)
            self._view = self._turn.view((), observation, info)
        self._outcome, self._over = Outcome(), False

    def to_move(self) -> int | None:
        return None if self._over else 0

    def view(self, seat: int) -> View:
        return self._view

    def outcome(self, seat: int) -> Outcome:
        return self._outcome

    def play(self, action: str) -> None:
        listed = self._view.actions
        if self._over or (listed and action not in listed and not self._kind.judges_any_text):
            raise IllegalAction(action)
        parsed = self._turn.parse(action)
        with self._chance.lent():
            observation, reward, terminated, truncated, info = self._env.step(parsed)
            if not (terminated or truncated):
                self._turn = self._kind.masked(self._env, info)
        self._over, total = bool(terminated or truncated), self._outcome.score + float(reward)
        solved = self._over and total >= self._kind.solved - 1e-9
        self._outcome = Outcome(total, total, info.get("is_success", solved))
        played = f"You play {' '.join(action.split()) or 'nothing'}. Reward: {float(reward):.4g}."
        view = self._turn.view((*self._view.events, played), observation, info)
        self._view = View(view.events, "", (), view.anchor) if self._over else view

    def play_nothing(self) -> None:
        if self._kind.judges_any_text:
            self.play("")

    def random_action(self, rng: random.Random) -> str:
        sampled = None if self._view.actions else self._turn.sample(self._env, rng.getrandbits(32))
        return super().random_action(rng) if sampled is None else sampled

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def as_text(value: Any) -> str:
    """An observation or an action, with four significant digits to a float."""
    if isinstance(value, np.ndarray | np.generic):
        if value.size > _MOST_NUMBERS:
            raise UserError(f"An observation of shape {value.shape} is too large to show as text.")
        value = value.tolist()
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {as_text(part)}" for key, part in value.items())
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(as_text, value))}]"
    return f"{value + 0:.4g}" if isinstance(value, float) else str(value)


@dataclasses.dataclass(frozen=True)
class ActionSpace:
    """How the actions of `space` are written.

    Attributes:
      listed: Each action by its text, or nothing if they are open.
      hint: Tells the model what to write.
      allowed: What a mask leaves of open actions, if there is one.
    """

    space: Any
    listed: Mapping[str, Any]
    hint: str
    allowed: masks.Dimensions | None = None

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
        if not self.space.contains(action) or (self.allowed and not _within(action, self.allowed)):
            raise IllegalAction(text)
        return action

    def masked(self, spaces: Any, mask: Any, is_sb3: bool) -> "ActionSpace":
        """The actions that `mask` allows. Open ones are listed, if few enough are left.

        Args:
          is_sb3: Whether `mask` came from `action_masks()`, which settles how to read a flat one.
        """
        readings = []
        if allowed := masks.allowed_values(spaces, self.space, mask):
            if not self.listed:
                listed = {as_text(action): action for action in _combinations(self.space, allowed)}
                return dataclasses.replace(self, listed=listed, allowed=allowed)
            readings.append([name for name, each in self.listed.items() if _within(each, allowed)])
        if self.listed and (flags := masks.flags(mask, len(self.listed))):
            readings.append(list(itertools.compress(self.listed, flags)) or list(self.listed)[:1])
        if not readings:
            raise UserError(
                f"The action mask {reprlib.repr(mask)} does not fit {self.space}. Give what that"
                " space's sample(mask=…) takes, SB3's flat mask, or a flag for each listed action."
            )
        if readings[0] != readings[-1] and not is_sb3:
            raise UserError(
                f"The action mask {reprlib.repr(mask)} is ambiguous in {self.space}: its flags may"
                " be for the values of each dimension, or for the listed actions. Return the"
                " former from a method action_masks(), or give what sample(mask=…) takes."
            )
        if not readings[0]:
            raise UserError("The action mask allows nothing that the option actions lists.")
        return dataclasses.replace(self, listed={name: self.listed[name] for name in readings[0]})


def describe_actions(spaces: Any, space: Any, names: tuple[str, ...]) -> ActionSpace:
    """Lists the actions of a small discrete `space`, under `names` if there are any.

    Args:
      spaces: The module `gymnasium.spaces`.
    """
    if values := _every_action(spaces, space):
        if names and len(names) != len(values):
            raise UserError(f"The option actions has {len(names)} names for {len(values)} actions.")
        listed = dict(zip(names or map(as_text, values), values, strict=True))
        return ActionSpace(space, listed, f"The actions are {', '.join(listed)}.")
    if isinstance(space, spaces.Text):
        described = ActionSpace(space, {}, "An action is text.")
    elif isinstance(space, spaces.Box):
        bounds = f"from {as_text(space.low.ravel())} to {as_text(space.high.ravel())}"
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
    dimensions = masks.dimensions_of(spaces, space)
    return _combinations(space, dimensions) if dimensions else []


def _combinations(space: Any, dimensions: masks.Dimensions) -> list[Any]:
    """The actions that take a value from each of `dimensions`, or none if they are too many."""
    if math.prod(map(len, dimensions)) > _MOST_LISTED:
        return []
    if not space.shape:
        return list(dimensions[0])
    combinations = itertools.product(*dimensions)
    return [np.array(each, space.dtype).reshape(space.shape) for each in combinations]


def _within(action: Any, dimensions: masks.Dimensions) -> bool:
    numbers = np.ravel(action).tolist()
    return all(number in values for number, values in zip(numbers, dimensions, strict=True))
