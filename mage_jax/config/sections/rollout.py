"""The config's sections about how meta-episodes are played, in training and evaluation."""

import dataclasses

from mage_jax.config.sections.declaring import setting


@dataclasses.dataclass(frozen=True)
class RolloutSettings:
    groups: int = setting(16, "Groups played in a step.", least=1, most=65536)
    group_size: int = setting(8, "Meta-episodes in a group.", least=1, most=4096)
    stratified: bool = setting(
        False, "[Spread](method.md#stratified-sampling) the deals and a group's draws evenly."
    )
    lookahead: int = setting(
        0,
        "How many later steps' groups may start while this step's last games finish; 0 waits.",
        least=0,
        most=8,
    )
    episodes: int = setting(3, "Episodes in a meta-episode.", least=1, most=10**5)
    memory: str = setting(
        "both",
        "What later episodes see of earlier ones.",
        one_of=("history", "reflection", "both", "none"),
    )
    redeal: bool = setting(True, "Fresh chance draws in each episode, or the same start again.")
    stop_on_success: bool = setting(False, "End a meta-episode at its first success.")
    constrained: bool = setting(
        True, "Let the model spell only legal actions, rather than write free text with tags."
    )
    guided: bool = setting(
        False, "With `constrained` off: free reasoning, and then a tag that is always valid."
    )
    temperature: float = setting(1.0, "Sampling temperature in training.", above=0)
    prompt_tokens: int = setting(
        1024, "Longest prompt; the oldest memory is dropped to fit.", least=1, most=2**20
    )
    blocks_after: int = setting(
        10,
        "After this many episodes, a prompt that overflows drops the older half of its memory, so"
        " that the next ones share its prefix.",
        least=1,
    )
    response_tokens: int = setting(
        256, "Longest free-text response or constrained action.", least=1, most=2**20
    )
    note_tokens: int = setting(2, "Longest constrained reflection.", least=1, most=4096)
    note_words: tuple[str, ...] = setting(
        (), "If set, constrained reflections use only these words, each a single token."
    )
    note_penalty: float = setting(0.0, "For a reflection whose note is not empty.", least=0)
    note_characters: int = setting(2000, "A note is cut to this length.", least=1)
    invalid_penalty: float = setting(0.5, "For a response without a usable tag.", least=0)
    length_penalty: float = setting(
        0.0, "At the response limit; it rises from 0 at half of the limit.", least=0
    )

    @property
    def reflects(self) -> bool:
        return self.memory in ("reflection", "both")

    @property
    def sequence_tokens(self) -> int:
        """The most tokens that a prompt and its response hold together."""
        note = self.note_tokens if self.constrained and self.reflects else 0
        return self.prompt_tokens + max(self.response_tokens, note)


@dataclasses.dataclass(frozen=True)
class EvalSettings:
    every: int = setting(0, "Steps between evaluations; 0 evaluates only at the end.", least=0)
    opponents: tuple[str, ...] = setting((), "Held-out opponents, scored beside the training pool.")
    episodes: int = setting(0, "Episodes to play; 0 is as in training.", least=0, most=10**5)
    tasks: int = setting(
        128, "Tasks for each opponent and seat, where they are not enumerated.", least=2, most=10**6
    )
    memory_control: bool = setting(
        True, "Also score the agent with the memory of an unrelated meta-episode."
    )
    temperature: float = setting(0.0, "Sampling temperature; 0 is greedy.", least=0)
    top_k: int = setting(0, "Sample among this many likeliest tokens; 0 is all.", least=0)
    top_p: float = setting(1.0, "Sample within this much probability.", above=0, most=1)
