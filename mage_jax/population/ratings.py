"""Ratings from a round robin, in the game's own units."""

import numpy as np

_NORMAL_95 = 1.96


def rate(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Each member's rating, and the half-width of its 95% interval, which needs two tasks.

    `scores[t, i, j]` is what i scored against j on task t, and the ratings are the row means. With
    two seats and zero sum, they are the r with mean 0 that best fit r_i − r_j to those scores
    (Massey's least squares). All pairs play the same tasks, so the interval comes from the spread
    between tasks.
    """
    by_task = scores.mean(axis=2)
    if len(scores) < 2:
        return by_task.mean(axis=0), None
    stderr = by_task.std(axis=0, ddof=1) / np.sqrt(len(scores))
    return by_task.mean(axis=0), _NORMAL_95 * stderr
