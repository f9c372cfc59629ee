"""Mirrors of `metrics.jsonl` in other tools, and JAX's profiler."""

import contextlib
import math
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from etils import epath

from mage_jax.errors import UserError
from mage_jax.runs import storage

Tracker = Callable[[int, Mapping[str, float]], None]


@contextlib.contextmanager
def _on_disk(folder: epath.Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    """A local folder that stands for `folder`, and a function that brings `folder` up to date."""
    if not storage.is_bucket(folder):
        yield Path(folder), lambda: None
        return
    with tempfile.TemporaryDirectory() as staging:
        try:
            yield Path(staging), lambda: storage.upload(Path(staging), folder)
        finally:
            storage.upload(Path(staging), folder)


@contextlib.contextmanager
def tensorboard(folder: epath.Path, first_step: int) -> Iterator[Tracker]:
    """TensorBoard hides what an earlier attempt wrote from `first_step` on."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    with _on_disk(folder) as (local, publish):
        local.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads files in the order of their names. Its `Writer` would add a thread and
        # a queue, and an event for every value.
        with (local / f"events.out.tfevents.{time.time():.3f}").open("xb") as file:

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


@contextlib.contextmanager
def weights_and_biases(root: epath.Path, project: str, config: dict[str, Any]) -> Iterator[Tracker]:
    """Every attempt at the run in `root` logs to one W&B run, whose id is kept there."""
    try:
        from wandb import Error, Settings, init
    except ImportError as error:
        raise UserError(
            "wandb.project needs the 'wandb' extra: pip install '.[wandb]' in mage-jax's folder."
        ) from error
    identity = storage.read(root / "wandb_id.txt").strip() or uuid.uuid4().hex
    storage.write(root / "wandb_id.txt", identity + "\n")
    with _on_disk(root) as (local, _):
        try:
            run = init(
                project=project,
                name=root.name,
                id=identity,
                resume="allow",
                config=config,
                dir=local,
                reinit="create_new",  # Leaves alone a run that the user's notebook has open.
                settings=Settings(console="off", quiet=True),
            )
        except Error as error:
            raise UserError(f"Cannot start Weights & Biases: {error}") from error
        with run:
            # W&B's own step may never go back, but a resume does, to the last checkpoint.
            run.define_metric("*", step_metric="step")
            yield lambda step, row: run.log({"step": step, **row})


@contextlib.contextmanager
def profiling(folder: epath.Path) -> Iterator[None]:
    with _on_disk(folder) as (local, _), jax.profiler.trace(local):
        yield
