"""Prefix trees laid out in depth-first order, the form in which shared prefixes are computed once.

In that order node i sees node j exactly when j ≤ i < ends[j], and its position is its depth. The
learner lays out tokens this way, and the sampler pages of its cache.
"""

from collections.abc import Sequence


def common_length(left: Sequence[int], right: Sequence[int]) -> int:
    """The length of the longest common prefix of two sequences of one type."""
    low, high = 0, min(len(left), len(right))
    if left[:high] == right[:high]:  # As it mostly is among sorted prompts.
        return high
    while low < high:  # Bisecting compares slices in C, which beats a loop over items.
        middle = (low + high + 1) // 2
        if left[low:middle] == right[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class Forest:
    """Grows by whole sequences. Sorted input gives every distinct prefix a single node."""

    def __init__(self) -> None:
        self.items: list[int] = []
        self.depths: list[int] = []
        self._ends: list[int] = []
        self._last: Sequence[int] = ()
        self._path: list[int] = []  # The nodes of the last sequence, whose ends are still open.

    def __len__(self) -> int:
        return len(self.items)

    def growth(self, sequence: Sequence[int]) -> int:
        """How many nodes adding `sequence` would create."""
        return len(sequence) - common_length(self._last, sequence)

    def add(self, sequence: Sequence[int]) -> Sequence[int]:
        """Adds `sequence` and returns the node of each item, valid until the next call."""
        shared, size = common_length(self._last, sequence), len(self)
        for node in self._path[shared:]:
            self._ends[node] = size
        new = len(sequence) - shared
        self._path[shared:] = range(size, size + new)
        self.items.extend(sequence[shared:])
        self.depths.extend(range(shared, len(sequence)))
        self._ends.extend([0] * new)
        self._last = sequence
        return self._path

    def ends(self) -> list[int]:
        """For each node, one past its last descendant."""
        ends = list(self._ends)
        for node in self._path:
            ends[node] = len(self)
        return ends


def bucket(size: int, least: int) -> int:
    """`size` rounded up to `least` times a power of two, so that few shapes are ever compiled."""
    return least << max(0, (size - 1) // least).bit_length()


def coarse_bucket(size: int, least: int) -> int:
    """`size` rounded up to `least` times a power of eight, for padding that costs little."""
    return least if size <= least else coarse_bucket(size, 8 * least)
