"""Plays matchups on all hosts at once: each takes a share, and all get every result."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax

from mage_jax.errors import RunError, Stopped, UserError
from mage_jax.models.decoder import Variables
from mage_jax.rollout.driver import GameHosts
from mage_jax.rollout.host import Setup, collecting_rarely
from mage_jax.rollout.records import Matchup, MetaEpisode
from mage_jax.runs import hosts
from mage_jax.runs.experiment import Experiment
from mage_jax.runs.model import Model
from mage_jax.sampling.drawing import Drawing
from mage_jax.sampling.sampler import Sampler

_LONGEST_RUN = 8


@dataclasses.dataclass(frozen=True)
class Arena:
    """This host's game hosts and sampler."""

    games: GameHosts
    sampler: Sampler
    stop: hosts.StopRequest

    def play(
        self, matchups: Sequence[Matchup], policies: Mapping[str, Variables], how: Drawing
    ) -> list[MetaEpisode]:
        """Raises `Stopped` on every host if a signal has reached any of them."""
        host, count = jax.process_index(), jax.process_count()
        # Dealing short runs keeps most groups whole, and spreads the slow opponents over the hosts.
        run = max(1, min(_LONGEST_RUN, len(matchups) // count))
        owners = [index // run % count for index in range(len(matchups))]
        share = [each for each, owner in zip(matchups, owners, strict=True) if owner == host]
        with hosts.failing_together(RunError, UserError), self.sampler.serving(policies, how):
            played = self.games.play(share, self.sampler.round, lambda: bool(self.stop.signal))
        results = hosts.all_gather((self.stop.signal, played or []))
        if signal := max(signal for signal, _ in results):
            raise Stopped(signal)
        shares = [iter(played) for _, played in results]
        return [next(shares[owner]) for owner in owners]


@contextlib.contextmanager
def open_arena(
    experiment: Experiment, model: Model, stop: hosts.StopRequest | None = None
) -> Iterator[Arena]:
    settings = experiment.settings
    setup = Setup(settings.game, settings.rollout, experiment.blueprint.chat)
    with contextlib.closing(GameHosts(setup)) as games, collecting_rarely():
        sampler = Sampler(model.placement.engine, model.writable)
        yield Arena(games, sampler, stop or hosts.StopRequest())
