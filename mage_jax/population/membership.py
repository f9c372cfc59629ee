"""Which snapshots are in the population, which of them play, and how the agent fares against each.

It is a value that each checkpoint stores, so it resumes exactly.
"""

import collections
import dataclasses
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mage_jax import seeds
from mage_jax.config.sections.games import PopulationSettings
from mage_jax.population.pool import Pool, draw, normalised
from mage_jax.rollout.contestants import SNAPSHOTS, Contestant, Snapshot
from mage_jax.rollout.records import MetaEpisode

_LATEST_WEIGHT = 0.25  # The weight of a step's result in a running score.


@dataclasses.dataclass(frozen=True)
class Member:
    """The snapshot taken after `step`.

    Attributes:
      share: Its part of the games against snapshots, until the next one is taken.
      score: The agent's running mean score against it; None until they have met.
    """

    step: int
    share: float = 0.0
    score: float | None = None


@dataclasses.dataclass(frozen=True)
class Population:
    """The snapshots that the agent may meet."""

    members: tuple[Member, ...] = ()  # Oldest first.

    @property
    def steps(self) -> list[int]:
        return [member.step for member in self.members]

    def admit(self, step: int, settings: PopulationSettings, seed: int) -> "Population":
        """Adds a snapshot, makes room, and draws the ones that play until the next is added."""
        members = [*self.members, Member(step)]
        while len(members) > settings.capacity:
            del members[_most_crowded([member.step for member in members])]
        pool = _priorities(members, settings.matchmaking)
        seed = seeds.derive(seed, "snapshots", step)
        draws = collections.Counter(draw(pool, settings.active_snapshots, seed))
        shares = {member: draws[Snapshot(member.step)] / draws.total() for member in members}
        return Population(tuple(dataclasses.replace(m, share=share) for m, share in shares.items()))

    def fill(self, pool: Pool) -> Pool:
        """`pool` with the weight of `snapshots` spread over the active ones."""
        weights = dict(pool)
        total = weights.pop(SNAPSHOTS, 0.0)
        return normalised(weights | {Snapshot(m.step): total * m.share for m in self.members})

    def lacks(self, pool: Iterable[Contestant]) -> list[Contestant]:
        """The snapshots in `pool` that are still to be taken, or have left."""
        return [each for each in pool if isinstance(each, Snapshot) and each.step not in self.steps]

    def record(self, played: Sequence[MetaEpisode]) -> "Population":
        """Updates the running score against each snapshot that was `played`."""
        scores: dict[Contestant, list[float]] = collections.defaultdict(list)
        for meta in played if self.members else ():
            for opponent in dict.fromkeys(meta.matchup.opponents):
                scores[opponent] += [outcome.score for outcome in meta.outcomes]

        def updated(member: Member) -> Member:
            if not (results := scores[Snapshot(member.step)]):
                return member
            latest = statistics.fmean(results)
            earlier = latest if member.score is None else member.score
            return dataclasses.replace(member, score=earlier + _LATEST_WEIGHT * (latest - earlier))

        return Population(tuple(map(updated, self.members)))

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Population":
        return cls(tuple(Member(**member) for member in stored["members"]))


def _most_crowded(steps: Sequence[int]) -> int:
    """Who leaves: the one whose neighbours are closest, so that the rest span the run evenly."""
    return min(range(1, len(steps) - 1), key=lambda i: steps[i + 1] - steps[i - 1], default=0)


def _priorities(members: Sequence[Member], matchmaking: str) -> Pool:
    """Prioritised weights are 1 / rank, which needs no scale: the unmet, then the hardest."""
    ranked = sorted(members, key=lambda member: (member.score is not None, member.score or 0))
    weights = {
        member.step: 1 / rank if matchmaking == "prioritised" else 1.0
        for rank, member in enumerate(ranked, start=1)
    }
    return normalised({Snapshot(step): weights[step] for step in sorted(weights)})
