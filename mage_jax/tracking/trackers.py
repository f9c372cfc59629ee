"""Mirrors of `metrics.jsonl` in other tools."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mage_jax.errors import UserError

Tracker = Callable[[int, Mapping[str, float]], None]


@contextlib.contextmanager
def tensorboard(folder: Path, first_step: int, publish: Callable[[], None]) -> Iterator[Tracker]:
    """Writes events for TensorBoard, which hides an earlier attempt's from `first_step` on.

    Args:
      publish: Called after each write.
    """
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder.mkdir(parents=True, exist_ok=True)
    # TensorBoard reads files in the order of their names. Its `Writer` would add a thread and a
    # queue, and an event for every value.
    with (folder / f"events.out.tfevents.{time.time():.3f}").open("xb") as file:

        def write(**fields: Any) -> None:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
            file.flush()

        write(file_version="brain.Event:2")
        write(step=first_step, session_log=SessionLog(status=SessionLog.START))

        def track(step: int, row: Mapping[str, float]) -> None:
            values = [
                Summary.Value(tag=name, simple_value=value)
                for name, value in row.items()
                if math.isfinite(value)
            ]
            write(step=step, summary=Summary(value=values))
            publish()

        yield track


def require_wandb() -> None:
    """Raises `UserError` unless Weights & Biases is installed."""
    try:
        import wandb  # noqa: F401
    except ImportError as error:
        raise UserError(
            "wandb.project needs the 'wandb' extra: pip install 'mage-jax[wandb]'"
        ) from error


@contextlib.contextmanager
def weights_and_biases(
    folder: Path, project: str, name: str, identity: str, config: dict[str, Any]
) -> Iterator[Tracker]:
    """Logs to the W&B run whose id is `identity`, which it starts or resumes."""
    import wandb

    try:
        run = wandb.init(
            project=project,
            name=name,
            id=identity,
            resume="allow",
            config=config,
            dir=folder,
            reinit="create_new",  # Leaves alone a run that the user's notebook has open.
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        raise UserError(f"Cannot start Weights & Biases: {error}") from error
    with run:
        # W&B's own step may never go back, but a resume does, to the last checkpoint.
        run.define_metric("*", step_metric="step")
        yield lambda step, row: run.log({"step": step, **row})
