"""What a seat carries from one episode to the next: the designs that `rollout.memory` names."""

import abc
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, ClassVar

from mage_jax.games.protocol import View
from mage_jax.rollout.records import MemoryState, Recollection

Reflect = Callable[[], Awaitable[str]]  # Asks the model for a note on the episode that has ended.


class Memory(abc.ABC):
    """The memory of one seat through one meta-episode. JSON can hold its `state`.

    Attributes:
      remembers: Whether a prompt depends on earlier episodes at all.
      reflects: Whether `update` asks the model.
      episodes: All that have ended, oldest first.
      updates: How many of them it has taken in itself, rather than from a state.
      forgotten: How many are no longer shown, as prompts had no room for them.
    """

    remembers: ClassVar[bool] = True
    reflects: ClassVar[bool] = False

    def __init__(self, state: Iterable[Sequence[Any]] = ()) -> None:
        self.episodes = [Recollection(tuple(events), note) for events, note in state]
        self.updates = self.forgotten = 0

    @property
    def state(self) -> MemoryState:
        return tuple(self.episodes)

    @abc.abstractmethod
    def show(self) -> Sequence[Recollection]:
        """What a prompt is to hold of each episode that is not forgotten."""

    async def update(self, view: View, reflect: Reflect) -> None:
        """Takes in the episode that ended in `view`."""
        note = await reflect() if self.reflects else None
        self.episodes.append(Recollection(view.events, note))
        self.updates += 1


class NoMemory(Memory):
    """Every episode is like the first."""

    remembers = False

    def show(self) -> Sequence[Recollection]:
        return ()


class History(Memory):
    """The earlier episodes as they were played."""

    def show(self) -> Sequence[Recollection]:
        return self.episodes[self.forgotten :]


class Reflections(Memory):
    """A note on each earlier episode, and nothing else of it, as in the paper."""

    reflects = True

    def show(self) -> Sequence[Recollection]:
        return [Recollection((), each.note) for each in self.episodes[self.forgotten :]]


class HistoryWithReflections(History):
    """The earlier episodes, each followed by its note."""

    reflects = True


MEMORIES: dict[str, type[Memory]] = {
    "none": NoMemory,
    "history": History,
    "reflection": Reflections,
    "both": HistoryWithReflections,
}
