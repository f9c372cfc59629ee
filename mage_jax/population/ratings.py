"""Ratings from a round robin, in the game's own units."""

import numpy as np

_NORMAL_95 = 1.96


def rate(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each member's rating, and the half-width of its 95% interval.

    `scores[t, i, j]` is what i won from j on task t. The ratings r with mean 0 that best fit
    r_i − r_j to those scores (Massey's least squares) are the row means. All pairs play the same
    tasks, so the interval comes from the spread between tasks.
    """
    by_task = scores.mean(axis=2)
    stderr = by_task.std(axis=0, ddof=1) / np.sqrt(len(scores))
    return by_task.mean(axis=0), _NORMAL_95 * stderr
