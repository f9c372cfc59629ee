"""Plays matchups on all hosts at once: each takes a share, and all get every result."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax

from mage_jax.devices import hosts
from mage_jax.errors import RunError, Stopped, UserError
from mage_jax.models.decoder import Variables
from mage_jax.rollout.records import Matchup, MetaEpisode
from mage_jax.rollout.workers import GameWorkers
from mage_jax.sampling.drawing import SamplingOptions
from mage_jax.sampling.sampler import Sampler
from mage_jax.sampling.scheduler import Usage

_MOST_DEALT_AT_ONCE = 8


@dataclasses.dataclass
class RolloutRunner:
    """This host's game workers and sampler.

    Attributes:
      usage: What the sampler did in the latest `play`.
    """

    workers: GameWorkers
    sampler: Sampler
    stop: hosts.StopRequest
    usage: Usage = dataclasses.field(default_factory=Usage)

    def play(
        self,
        matchups: Sequence[Matchup],
        policies: Mapping[str, Variables],
        options: SamplingOptions,
    ) -> list[MetaEpisode]:
        """Plays every matchup. Raises `Stopped` on all hosts if a signal has reached any."""
        host, count = jax.process_index(), jax.process_count()
        # Dealing a few at a time keeps most groups whole, and spreads the slow opponents.
        at_once = max(1, min(_MOST_DEALT_AT_ONCE, len(matchups) // count))
        owners = [index // at_once % count for index in range(len(matchups))]
        share = [each for each, owner in zip(matchups, owners, strict=True) if owner == host]
        scheduler = self.sampler.serving(policies, options)
        with hosts.failing_together(RunError, UserError):
            played = self.workers.play(share, scheduler.round, lambda: bool(self.stop.signal))
        self.usage = scheduler.usage
        results = hosts.all_gather((self.stop.signal, played or []))
        if signal := max(signal for signal, _ in results):
            raise Stopped(signal)
        shares = [iter(played) for _, played in results]
        return [next(shares[owner]) for owner in owners]

    def check_stop(self) -> None:
        """Raises `Stopped` on all hosts if a signal has reached any."""
        if signal := max(hosts.all_gather(self.stop.signal)):
            raise Stopped(signal)
