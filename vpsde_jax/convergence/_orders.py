"""An order of convergence, or the reason why a slope would mislead."""

import dataclasses
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float, Int

Status = Literal[
    "asymptotic",
    "not yet asymptotic",
    "unstable",
    "at rounding",
    "in the noise",
    "exact",
    "not measured",
]

_SETTLED = 0.1
_PRECISE = 0.03  # The largest standard error of an order that is worth quoting.


@dataclasses.dataclass(frozen=True)
class Order:
    """An order of convergence, or the reason why there is none.

    Attributes:
        value: The order p, for errors that fall as 1/steps^p. NaN unless `status` is "asymptotic".
        status: "asymptotic" if the slope of the errors has settled, or else why it is not quoted.
        local: The slope between each two neighbouring step counts, of shape (counts - 1,).
    """

    value: float
    status: Status
    local: Float[np.ndarray, " counts-1"]

    def __str__(self) -> str:
        return f"{self.value:.2f}" if self.status == "asymptotic" else self.status


def estimate_order(
    steps: Int[np.ndarray, " counts"],
    errors: Float[np.ndarray, " counts"],
    standard_errors: Float[np.ndarray, " counts"],
    rounding: float,
    unstable: Bool[np.ndarray, " counts"],
) -> Order:
    """The slope at the finest step counts that show one, if it has stopped changing."""
    excuses: dict[Status, np.ndarray] = {
        "unstable": unstable | ~np.isfinite(errors),
        "at rounding": errors <= rounding,
        "in the noise": errors <= 4 * standard_errors,
    }
    unusable = np.any(list(excuses.values()), axis=0)
    errors = np.where(unusable, np.nan, errors)
    log_steps, log_errors, log_noise = np.log(steps), np.log(errors), standard_errors / errors

    def slope(coarse: int, fine: int) -> tuple[float, float]:
        span = log_steps[fine] - log_steps[coarse]
        noise = np.hypot(log_noise[coarse], log_noise[fine])
        return (log_errors[coarse] - log_errors[fine]) / span, noise / span

    local = -np.diff(log_errors) / np.diff(log_steps)
    pairs = ((i, j) for j in reversed(range(len(steps))) for i in reversed(range(j)))
    pair = next((pair for pair in pairs if slope(*pair)[1] <= _PRECISE), None)
    if pair is None or excuses["unstable"][-1]:
        last = np.flatnonzero(unusable)[-1:]
        status: Status = next(
            (name for name, mask in excuses.items() if mask[last].any()), "in the noise"
        )
        return Order(np.nan, status, local)

    value, noise = slope(*pair)
    # How far the other local orders, from one before the pair on, are from it beyond their noise.
    others = [slope(i, i + 1) for i in range(max(pair[0] - 1, 0), len(local)) if (i, i + 1) != pair]
    drifts = [
        abs(other - value) - 3 * (spread + noise) for other, spread in others if other == other
    ]
    doublings = min(1, (log_steps[pair[1]] - log_steps[max(pair[0] - 1, 0)]) / np.log(4))
    # Orders are whole numbers unless β is singular, so any other slope must be very steady.
    whole = abs(value - round(value)) <= _SETTLED
    allowed = doublings * (_SETTLED if whole else _SETTLED / 10)
    steady = max(drifts, default=np.inf) <= allowed and (whole or noise == 0)
    if steady and value > 0.25:
        return Order(float(value), "asymptotic", local)
    return Order(np.nan, "not yet asymptotic", local)
