"""Lends the global random generators to one episode at a time."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

SEEDS = 2**32  # NumPy's global generator takes no more.


class GlobalRandom:
    """One episode's own state of `random` and `numpy.random`.

    Code that draws from them only under `lent` replays from its seed, however many other episodes
    run between its steps.
    """

    def __init__(self, seed: int) -> None:
        self._python = random.Random(seed).getstate()
        self._numpy: Any = np.random.RandomState(seed % SEEDS).get_state()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Puts this state in place for the block, and the caller's back after it."""
        python, numpy = random.getstate(), np.random.get_state()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        try:
            yield
        finally:
            self._python, self._numpy = random.getstate(), np.random.get_state()
            random.setstate(python)
            np.random.set_state(numpy)
