"""The config's sections about the game and the opponents."""

import dataclasses
from typing import Any

from mage_jax.config.sections.declaring import setting


@dataclasses.dataclass(frozen=True)
class GameSettings:
    name: str = setting("kuhn", "A built-in game, `module:Class` or `file.py:Class`.")
    options: dict[str, Any] = setting({}, "Keyword arguments of the game's class.")
    processes: int = setting(1, "Game-worker processes on each host.", least=1, most=256)
    timeout: float = setting(
        600.0, "Seconds that a game worker may stay silent before the run stops.", above=0
    )


@dataclasses.dataclass(frozen=True)
class PopulationSettings:
    opponents: tuple[str, ...] = setting(
        (),
        "Training opponents, each `name` or `name=weight`: a script, `snapshots`, `mirror`,"
        " `run:WORKDIR[@STEP]` or `model:SOURCE`. Empty for a one-seat game.",
    )
    snapshot_every: int = setting(0, "Steps between snapshots; 0 takes none.", least=0)
    capacity: int = setting(16, "Most snapshots in the population.", least=1, most=1024)
    active_snapshots: int = setting(
        4, "Most snapshots that a step plays, and so that are on the devices.", least=1
    )
    matchmaking: str = setting(
        "uniform",
        "How those are drawn; `prioritised` favours the ones that the agent does worst against.",
        one_of=("uniform", "prioritised"),
    )
    mixed_groups: bool = setting(
        False, "Draw an opponent for each member rather than each group (an ablation)."
    )
