"""Counts the time that JAX spends on tracing and compiling."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax


@contextlib.contextmanager
def compile_clock() -> Iterator[Callable[[], float]]:
    """Yields a function that gives the seconds so far. Nested traces count once."""
    spans: list[tuple[float, float]] = []

    def note(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    def seconds() -> float:
        total = reached = 0.0
        for start, end in sorted(spans):
            total += max(0.0, end - max(start, reached))
            reached = max(reached, end)
        return total

    jax.monitoring.register_event_time_span_listener(note)
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_time_span_listener(note)
