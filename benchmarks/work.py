"""What every side of the benchmark is asked to do, and the process in which it does so.

The peers live in an environment of their own, so this imports only the standard library.
"""

import dataclasses
import os
import pickle
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

Tokens = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Sample:
    """Continue each prompt `copies` times, at temperature 1, for exactly `new_tokens`."""

    prompts: list[Tokens]
    copies: int
    new_tokens: int


@dataclasses.dataclass(frozen=True)
class Turn:
    """A prompt and its response.

    Attributes:
      sampled: The places in the response at which the model had a choice.
      allowed: For each of those, the tokens that it chose among; empty for free text.
    """

    prompt: Tokens
    response: Tokens
    sampled: Tokens
    allowed: tuple[Tokens, ...]
    logprobs: tuple[float, ...]
    advantage: float

    @property
    def context(self) -> Tokens:
        """All that a model has to read to score the response."""
        return self.prompt + self.response[: self.sampled[-1]]


@dataclasses.dataclass(frozen=True)
class Replay:
    """Sample recorded turns again, if there are `waves`, and learn from them.

    Attributes:
      waves: Wave n holds turn n of every meta-episode.
      settings: The config, as nested dictionaries.
      adapter: The starting matrix A [layers, inputs, rank] of each adapted projection.
      extrapolate: Whether a peer computes equal turns once, and multiplies its time up.
    """

    waves: list[list[Turn]]
    minibatches: list[list[Turn]]
    settings: dict[str, Any]
    adapter: dict[str, list]
    extrapolate: bool = False


@dataclasses.dataclass(frozen=True)
class Step:
    """The first training step of a config, with its games. Only mage_jax can do this."""

    settings: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ToolStep(Step):
    """A step of GRPO on the example's task, for which a peer has a trainer of its own.

    Attributes:
      tickets: The row of each group.
    """

    tickets: tuple[dict[str, Any], ...] = ()


@dataclasses.dataclass(frozen=True)
class Result:
    """`seconds` leaves `compile_seconds` out. `figures` holds whatever else was measured."""

    seconds: float
    compile_seconds: float = 0.0
    figures: dict[str, float] = dataclasses.field(default_factory=dict)
    replay: Replay | None = None


@dataclasses.dataclass(frozen=True)
class Job:
    """`work` on the model in `folder`. The side's `method` says how."""

    method: str
    work: Sample | Replay | Step | None
    folder: Path
    dtype: str


class Side:
    """A module's `serve`, in a process that keeps its compiled programs until it is closed."""

    def __init__(
        self, python: str, module: str, environment: Mapping[str, str] | None = None
    ) -> None:
        self._environment = {**os.environ, **(environment or {})}
        self._command = [python, "-m", f"benchmarks.{module}"]
        self._process: subprocess.Popen | None = None

    def run(self, job: Job) -> Result:
        self._process = self._process or subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parent.parent,
            env=self._environment,
        )
        assert self._process.stdin and self._process.stdout
        pickle.dump(job, self._process.stdin)
        self._process.stdin.flush()
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            raise SystemExit(f"{self._command[-1]} failed; its error is above.") from None

    def close(self) -> None:
        if self._process:
            self._process.communicate()
            self._process = None


def serve(**methods: Callable[[Job], Result]) -> None:
    """Answers the jobs of a `Side`. Whatever a library prints goes to standard error."""
    with os.fdopen(0, "rb") as jobs, os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        while jobs.peek(1):
            job = pickle.load(jobs)
            pickle.dump(methods[job.method](job), answers)
            answers.flush()
