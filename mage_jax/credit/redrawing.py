"""Dynamic sampling (DAPO, arXiv 2503.14476): replaces the groups that have nothing to teach."""

from collections.abc import Callable, Collection, Sequence

from mage_jax.config.sections.learning import CreditSettings
from mage_jax.credit.advantages import Credit, assign_credit
from mage_jax.rollout.records import MetaEpisode

# Plays these groups afresh, as attempt number so and so, in (group, member) order.
Replay = Callable[[Collection[int], int], Sequence[MetaEpisode]]


def credit_with_redraws(
    played: Sequence[MetaEpisode], replay: Replay, settings: CreditSettings
) -> tuple[list[MetaEpisode], list[Credit], int]:
    """The meta-episodes to learn from, their credit, and how many groups were played again.

    A group whose advantages are all 0 is replaced, up to `settings.redraws` times.
    """
    kept, credits, redrawn = list(played), assign_credit(played, settings), 0
    for attempt in range(1, settings.redraws + 1):
        pairs = zip(kept, credits, strict=True)
        teaching = {meta.matchup.group for meta, credit in pairs if credit.advantages.any()}
        if not (silent := {meta.matchup.group for meta in kept} - teaching):
            break
        fresh = iter(replay(silent, attempt))
        kept = [next(fresh) if meta.matchup.group in silent else meta for meta in kept]
        credits, redrawn = assign_credit(kept, settings), redrawn + len(silent)
    return kept, credits, redrawn
