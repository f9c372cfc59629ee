"""A seat's memory, and the latest part of it that its prompts show.

Dropping one episode at each turn would leave no two prompts with a common prefix. So in a long
meta-episode, a prompt that overflows loses the older half of its memory, and the next ones extend
it again. A turn then costs the same however many episodes came before.
"""

from mage_jax.config.settings import RolloutSettings
from mage_jax.games.protocol import View
from mage_jax.rollout.prompts import Asking, Prompt, Prompter, encode_prompt
from mage_jax.rollout.records import Memory, Recollection
from mage_jax.tokens.chat import Codec
from mage_jax.tokens.requests import Tokens


class Recall:
    """The episodes that one seat remembers, starting with `memory`. Each is worded once."""

    def __init__(
        self, prompter: Prompter, codec: Codec, rollout: RolloutSettings, memory: Memory
    ) -> None:
        self.episodes = list(memory)
        self._prompter, self._codec, self._limit = prompter, codec, rollout.prompt_tokens
        self._blocks_after = len(memory) + rollout.blocks_after
        self._forgotten = max(0, len(memory) - self._limit)  # An entry takes a token at least.
        self._shown = prompter.entries(memory, self._forgotten)

    def add(self, past: Recollection) -> None:
        """Remembers one more episode."""
        self.episodes.append(past)
        self._shown += self._prompter.entries(self.episodes, len(self.episodes) - 1)

    def prompt(self, asking: Asking, view: View) -> tuple[Prompt, Tokens, int]:
        """The prompt as it fits, its tokens, and how many entries it leaves out."""
        prompt, tokens, dropped = self._fit(asking, view)
        if dropped and len(self.episodes) >= self._blocks_after and len(self._shown) > 1:
            kept = max(1, (len(self._shown) - dropped + 1) // 2)
            self._forgotten += len(self._shown) - kept
            self._shown = self._shown[-kept:]
            prompt, tokens, dropped = self._fit(asking, view)
        fitted = prompt.without_oldest(dropped) if dropped else prompt
        return fitted, tokens, self._forgotten + dropped

    def _fit(self, asking: Asking, view: View) -> tuple[Prompt, Tokens, int]:
        prompt = self._prompter.word(asking, view, self.episodes, self._shown)
        return prompt, *encode_prompt(prompt, self._codec, self._limit)
