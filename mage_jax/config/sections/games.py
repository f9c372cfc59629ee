"""The config's sections about the game and the opponents."""

import dataclasses
from typing import Any

from mage_jax.config.sections.declaring import setting

_LONGEST_WAIT_SECONDS = 2**31 // 1000  # The system takes a wait in 32 bits of milliseconds.


@dataclasses.dataclass(frozen=True)
class GameSettings:
    name: str = setting("kuhn", "A built-in game, `module:Class` or `file.py:Class`.")
    options: dict[str, Any] = setting({}, "Keyword arguments of the game's class.")
    weight: float = setting(
        1.0, "The game's share of the groups, beside those of `mixture`; 0 only evaluates.", least=0
    )
    reward_scale: float = setting(
        1.0, "Multiplies the game's rewards, and not its scores.", above=0
    )
    mixture: dict[str, Any] = setting(
        {},
        "More games, by label. Each has a `name`, and may have `options`, `weight`, `reward_scale`,"
        " `opponents` and `eval_opponents`.",
    )
    processes: int = setting(1, "Game-worker processes on each host.", least=1, most=256)
    timeout: float = setting(
        600.0,
        "Seconds that a game worker may stay silent before the run stops.",
        above=0,
        most=_LONGEST_WAIT_SECONDS,
    )


@dataclasses.dataclass(frozen=True)
class PopulationSettings:
    opponents: tuple[str, ...] = setting(
        (),
        "Training opponents, each `name` or `name=weight`: a script, `snapshots`, `mirror`,"
        " `run:WORKDIR[@STEP]`, `model:SOURCE` or `api:MODEL`. Each other seat is drawn from them."
        " Empty for a one-seat game.",
    )
    snapshot_every: int = setting(0, "Steps between snapshots; 0 takes none.", least=0)
    capacity: int = setting(16, "Most snapshots in the population.", least=1, most=1024)
    active_snapshots: int = setting(
        4, "Most snapshots that a step plays, and so that are on the devices.", least=1, most=2**16
    )
    matchmaking: str = setting(
        "uniform",
        "How those are drawn; `prioritised` favours the ones that the agent does worst against.",
        one_of=("uniform", "prioritised"),
    )
    mixed_groups: bool = setting(
        False, "Draw an opponent for each member rather than each group (an ablation)."
    )


@dataclasses.dataclass(frozen=True)
class ApiSettings:
    concurrency: int = setting(
        16, "Most calls in flight to `OPENAI_BASE_URL` from each host.", least=1, most=1024
    )
    timeout: float = setting(120.0, "Seconds that one attempt may take.", above=0, most=86400)
    retries: int = setting(6, "Further attempts after a call fails.", least=0, most=100)
    temperature: float = setting(0.0, "The temperature that each call asks for.", least=0)
    max_tokens: int = setting(
        1024, "The longest reply that each call asks for; 0 leaves it to the server.", least=0
    )
    token_budget: int = setting(
        0, "A command stops once one host's calls have used this many tokens; 0 is no cap.", least=0
    )
