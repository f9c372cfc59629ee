"""Runs a subcommand, and turns its failures into a message and an exit status."""

import importlib
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from mage_jax.cli import arguments
from mage_jax.devices.machine import keep_freed_memory
from mage_jax.errors import RunError, Stopped, UserError

_OUT_OF_MEMORY = (
    "The device ran out of memory. Turn on learner.remat, or lower sampler.rows,"
    " learner.rows_per_device or learner.logit_chunk; LoRA (model.lora_rank) saves the most."
    " 'mage-jax plan' shows where the memory goes."
)


def main() -> NoReturn:
    keep_freed_memory()
    if sys.stderr:
        sys.stderr = io.TextIOWrapper(
            _OptionalOutput(sys.stderr.fileno(), "w", closefd=False),
            sys.stderr.encoding,
            "backslashreplace",
            line_buffering=True,
        )
    status = run(sys.argv[1:])
    if status == 1:  # Exiting politely would wait for hosts that may be waiting for this one.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def run(argv: Sequence[str]) -> int:
    """Returns 0, 1 for a failure, 2 for a user's mistake, or 128 plus a signal's number."""
    _log_to_stderr()
    try:
        flags = arguments.parse(argv)
        getattr(importlib.import_module("mage_jax.cli.commands"), f"run_{flags.command}")(flags)
    except UserError as error:
        return _fail(str(error), 2)
    except Stopped as stop:
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (RunError, OSError) as error:
        return _fail(str(error), 1)
    except Exception as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            return _fail(f"{_OUT_OF_MEMORY}\n{str(error).splitlines()[0]}", 1)
        traceback.print_exc()
        return 1
    return 0


def _fail(message: str, status: int) -> int:
    print(f"mage-jax: {message}", file=sys.stderr, flush=True)
    return status


class _OptionalOutput(io.FileIO):
    """Drops what it cannot write, so that a run outlives its terminal, or the `tee` after it."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


class _CurrentStderr(logging.Handler):
    """The live display swaps `sys.stderr`, to keep messages above its panel."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


def _log_to_stderr() -> None:
    log = logging.getLogger("mage_jax")
    if not log.handlers:
        log.addHandler(_CurrentStderr())
        log.setLevel(logging.INFO)
        log.propagate = False
