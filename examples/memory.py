"""A memory of one's own. See docs/memory.md."""

from collections.abc import Awaitable, Callable

from mage_jax import Memory, View


class Lessons(Memory):
    """The five lessons that the model has drawn most recently, each only once."""

    label = "Lesson: {note}"

    def show(self, view: View) -> list[str]:
        return self.state

    async def update(self, view: View, ask: Callable[[str], Awaitable[str]]) -> None:
        lesson = (await ask("What did this episode teach you?")).strip()
        if lesson:
            others = [each for each in self.state if each != lesson]
            self.state = [*others[-4:], lesson]
