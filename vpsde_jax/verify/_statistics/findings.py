"""What every test is given, and what it returns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .._report import Cause
from .scores import critical_score


class Allowance(NamedTuple):
    """At each time, the errors that the tests must let pass, in stds."""

    mean: Float[np.ndarray, "times 1"]
    std: Float[np.ndarray, "times 1"]


class Finding(NamedTuple):
    """The worst score among a family of tests, and what it would mean if it were no accident."""

    cause: Cause
    score: float
    tests: int
    message: str

    def fails(self, false_alarm: float) -> bool:
        return not self.score <= critical_score(false_alarm, self.tests)


def worst_of(
    cause: Cause, scores: np.ndarray, describe: Callable[..., str], tests: int | None = None
) -> Finding:
    """`describe` takes the index of the worst score. A NaN is the worst of all.

    Give the number of `tests` if `scores` holds only their extremes.
    """
    scores = np.nan_to_num(scores, nan=np.inf, posinf=np.inf)
    index = np.unravel_index(scores.argmax(), scores.shape)
    return Finding(cause, float(scores[index]), tests or scores.size, describe(*map(int, index)))
