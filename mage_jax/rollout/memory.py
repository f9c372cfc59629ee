"""What a seat carries from one episode to the next: the designs that `rollout.memory` names."""

import abc
import contextlib
import functools
import inspect
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from mage_jax.errors import RunError, UserError, origin, unknown
from mage_jax.games.protocol import View
from mage_jax.rollout.records import MemoryState, Recollection
from mage_jax.user_code import import_object

Shown = str | tuple[int, Recollection]  # Text, or an earlier episode after its number.


class Ask(Protocol):
    """Asks the model for a note, in a turn that is trained on the episodes that follow."""

    async def __call__(self, request: str = "", /) -> str:
        """The model reads the rules, its memory and the episode, and then `request`, which is
        `prompts.reflection` by default. The result is empty if its reply held no note."""


class Memory(abc.ABC):
    """A design of memory. One instance serves one seat through one meta-episode.

    Attributes:
      state: All that it remembers, as a value that JSON can hold. It starts as an empty list.
      remembers: Whether a prompt depends on earlier episodes at all.
      reflects: Whether `update` may ask the model.
      heading, label, request: Its defaults for `prompts.heading`, `.memory` and `.reflection`.
    """

    remembers = True
    reflects = True
    heading = "This episode:"
    label = "{note}"
    request = ""

    def __init__(self) -> None:
        self.state: Any = []

    @abc.abstractmethod
    def show(self, view: View) -> Iterable[Shown]:
        """The texts for the prompt about `view`. If that is too long, it loses the first ones."""

    @abc.abstractmethod
    async def update(self, view: View, ask: Ask) -> None:
        """Changes `state` after the episode that ended in `view`. It may await only `ask`."""

    def save(self) -> MemoryState:
        """A copy of `state`, which no later update changes."""
        return json.loads(json.dumps(self.state, allow_nan=False))

    def load(self, state: MemoryState) -> None:
        self.state = json.loads(json.dumps(state))


class _Recollections(Memory):
    """A design whose state is a list of `Recollection`."""

    label = "Your note: {note}"
    state: list[Recollection]

    def save(self) -> MemoryState:
        return tuple(self.state)

    def load(self, state: MemoryState) -> None:
        self.state = list(map(_read_recollection, state))


def _read_recollection(stored: Any) -> Recollection:
    match stored:
        case Recollection():
            return stored
        case [[*events], str() | None as note] if all(isinstance(each, str) for each in events):
            return Recollection(tuple(events), note)
    raise UserError(f"An entry of this memory is [[event, …], note], not {stored!r:.60}.")


class Notepad(_Recollections):
    """One note, which the model rewrites after each episode. An empty one leaves the old."""

    request = (
        "That episode is over. Rewrite your note, which is all that you will remember. Keep what"
        " still holds, add what you have just learned, and stay within {words} words."
    )

    def load(self, state: MemoryState) -> None:
        """It also takes the note alone, which is how a person would correct it."""
        super().load([Recollection((), state)] if isinstance(state, str) else state)

    def show(self, view: View) -> Iterable[Shown]:
        return [each.note for each in self.state if each.note]

    async def update(self, view: View, ask: Ask) -> None:
        kept = self.state[-1].note if self.state else ""
        self.state = [Recollection((), (await ask()).strip() or kept)]


class EpisodeLog(_Recollections):
    """A design that keeps every episode, and so can number them."""

    reflects = False
    heading = "Episode {episode}:"

    async def update(self, view: View, ask: Ask) -> None:
        self.state.append(Recollection(view.events, await ask() if self.reflects else None))


class NoMemory(EpisodeLog):
    """Every episode is like the first."""

    remembers = False

    def show(self, view: View) -> Iterable[Shown]:
        return ()


class Retrieval(EpisodeLog):
    """The few earlier episodes most like this one by BM25, and of equal ones the latest."""

    most = 4

    def show(self, view: View) -> Iterable[Shown]:
        from rank_bm25 import BM25Plus  # Plain BM25 ignores a word that half of the episodes hold.

        places = range(len(self.state))
        if len(places) > self.most:
            index = BM25Plus([_words(each.events) or ("",) for each in self.state])
            scores = index.get_scores(_words((*view.events, view.situation))).tolist()
            best = sorted(places, key=lambda at: (scores[at], at))[-self.most :]
            return [(at + 1, self.state[at]) for at in sorted(best)]
        return enumerate(self.state, start=1)


@functools.lru_cache(maxsize=2**14)
def _words(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", " ".join(texts).casefold()))


class History(EpisodeLog):
    """The earlier episodes as they were played.

    Attributes:
      updates: How many of them it has taken in itself, rather than loaded.
      forgotten: How many are no longer shown, as prompts had no room for them.
    """

    updates = forgotten = 0

    def show(self, view: View) -> Iterable[Shown]:
        return zip(itertools.count(self.forgotten + 1), self.state[self.forgotten :])

    async def update(self, view: View, ask: Ask) -> None:
        await super().update(view, ask)
        self.updates += 1


class HistoryWithReflections(History):
    """The earlier episodes, each followed by its note."""

    reflects = True


class Reflections(HistoryWithReflections):
    """A note on each earlier episode, and nothing else of it, as in the paper."""

    def show(self, view: View) -> Iterable[Shown]:
        notes = (Recollection((), each.note) for each in self.state[self.forgotten :])
        return zip(itertools.count(self.forgotten + 1), notes)


class _UsersMemory(Memory):
    """Runs a user's design, and rebuilds it from its state after each update.

    So it behaves in training as it will in the memory control, or once it has been stored.
    """

    def __init__(self, design: type[Memory], name: str) -> None:
        self._design, self._name = design, f"rollout.memory '{name}'"
        for attribute in ("remembers", "reflects", "heading", "label", "request"):
            setattr(self, attribute, getattr(design, attribute))
        with self._blamed():
            self.load(design().save())

    def show(self, view: View) -> Iterable[Shown]:
        with self._blamed():
            shown = self._rebuilt().show(view)
            texts = [shown] if isinstance(shown, str) else list(shown)
        if not all(isinstance(each, str) for each in texts):
            raise UserError(f"{self._name} must show texts, not {texts!r:.80}.")
        return filter(None, texts)

    async def update(self, view: View, ask: Ask) -> None:
        with self._blamed():
            memory = self._rebuilt()
            await memory.update(view, ask)
        try:
            self.state = memory.save()
        except (TypeError, ValueError) as error:
            raise UserError(f"{self._name} has a state that JSON cannot hold: {error}.") from error

    def _rebuilt(self) -> Memory:
        memory = self._design()
        memory.load(self.state)
        return memory

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (UserError, RunError):
            raise
        except Exception as error:
            raise UserError(f"{self._name} failed. {origin(error)}") from error


BUILT_IN: dict[str, type[Memory]] = {
    "none": NoMemory,
    "history": History,
    "reflection": Reflections,
    "both": HistoryWithReflections,
    "notepad": Notepad,
    "retrieval": Retrieval,
}


def load_design(name: str) -> Callable[[], Memory]:
    """What makes an empty memory: a built-in design, or the class at an import path."""
    if ":" not in name:
        if name not in BUILT_IN:
            raise unknown("rollout.memory", name, BUILT_IN)
        return BUILT_IN[name]
    design = import_object(name)
    if not (inspect.isclass(design) and issubclass(design, Memory)):
        raise UserError(f"rollout.memory is '{name}', which is no subclass of mage_jax.Memory.")
    if not inspect.iscoroutinefunction(design.update):
        raise UserError(f"In rollout.memory '{name}', write 'async def update'.")
    return functools.partial(_UsersMemory, design, name)
