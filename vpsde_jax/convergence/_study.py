"""The result of a study, and the order of convergence that its errors show.

Errors that fall as 1/steps^p lie on a line of slope -p in logarithms. Long steps, rounding and
sampling noise all bend that line. So an order is quoted only where neighbouring slopes agree, and
otherwise the study says what is in the way.
"""

import dataclasses
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool, Float, Int

from .._core.formatting import Row, format_table, json_ready
from .._schedules.base import Schedule

Status = Literal[
    "asymptotic",
    "not yet asymptotic",
    "unstable",
    "at rounding",
    "in the noise",
    "exact",
    "not measured",
]

_SETTLED = 0.1  # How much a slope may change when the steps double, and still be quoted.
_LEAST_ORDER = 0.25  # A flatter slope is an error that has stopped falling.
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
    obstacles: dict[Status, np.ndarray] = {
        "unstable": unstable | ~np.isfinite(errors),
        "at rounding": errors <= rounding,
        "in the noise": errors <= 4 * standard_errors,
    }
    unusable = np.any(list(obstacles.values()), axis=0)
    errors = np.where(unusable, np.nan, errors)
    log_steps, log_errors, log_noise = np.log(steps), np.log(errors), standard_errors / errors

    def slope(coarse: int, fine: int) -> tuple[float, float]:
        span = log_steps[fine] - log_steps[coarse]
        noise = np.hypot(log_noise[coarse], log_noise[fine])
        return (log_errors[coarse] - log_errors[fine]) / span, noise / span

    local = -np.diff(log_errors) / np.diff(log_steps)
    # The finest two counts that are far enough apart to give a precise slope. NaN is not precise.
    pairs = ((i, j) for j in reversed(range(len(steps))) for i in reversed(range(j)))
    pair = next((pair for pair in pairs if slope(*pair)[1] <= _PRECISE), None)
    if pair is None or obstacles["unstable"][-1]:
        last = np.flatnonzero(unusable)[-1:]
        status: Status = next(
            (name for name, mask in obstacles.items() if mask[last].any()), "in the noise"
        )
        return Order(np.nan, status, local)

    value, noise = slope(*pair)
    # Compare it with the local slopes from one count earlier on, allowing 3 standard errors.
    others = [slope(i, i + 1) for i in range(max(pair[0] - 1, 0), len(local)) if (i, i + 1) != pair]
    others = [(other, spread) for other, spread in others if not np.isnan(other)]
    drifts = [abs(other - value) - 3 * (spread + noise) for other, spread in others]
    # Counts that are close together leave a slope less room to change, so it is allowed less.
    doublings = min(1, (log_steps[pair[1]] - log_steps[max(pair[0] - 1, 0)]) / np.log(4))
    # Orders are whole numbers unless β is singular, so any other slope must be very steady.
    whole = abs(value - round(value)) <= _SETTLED
    allowed = doublings * (_SETTLED if whole else _SETTLED / 10)
    steady = max(drifts, default=np.inf) <= allowed and (whole or noise == 0)
    if steady and value > _LEAST_ORDER:
        return Order(float(value), "asymptotic", local)
    return Order(np.nan, "not yet asymptotic", local)


@dataclasses.dataclass(frozen=True, repr=False)
class Study:
    """The errors of a solver or a sampler at each step count, and how fast they fall.

    Printing a study shows its table. Each array has one entry for each step count. A solver's
    errors are in the state's own units. A sampler's are in σ, the std of a mode of its data.

    Attributes:
        solver: The name of the solver's class, or of the sampler's function.
        t: The time at which the errors are measured.
        steps: The step counts, in rising order.
        strong_error: For a solver, the root mean square distance from the true path, in one
            coordinate. For a deterministic sampler, the mean distance from the exact flow. NaN for
            a stochastic sampler, whose noise no reference can share.
        mean_error: For a solver, its mean minus the true one. For a sampler, the size of that
            error within a mode, in the coordinate where it is largest.
        variance_error: For a solver, its variance minus the true one. For a sampler, that error
            within a mode, averaged over the coordinates.
        unstable: Whether the steps blow the state up, or a sampler's result is not finite.
        strong: The order of `strong_error`, with its `value`, `status` and `local` slopes.
        weak: The same for `weak_error`.
        intervals: For each error that is sampled, by its name, low and high bounds of shape
            (counts, 2). Empty if nothing is sampled.
        schedule: The process.
        evaluations: How many states of a path a sampler shows the model. None for a solver.
        notes: Sentences on how a sampler's order was found. They are printed under the table.
        weight_error: For a sampler, the largest error in the share of a mode. None for a solver.
    """

    solver: str
    t: float
    steps: Int[np.ndarray, " counts"]
    strong_error: Float[np.ndarray, " counts"]
    mean_error: Float[np.ndarray, " counts"]
    variance_error: Float[np.ndarray, " counts"]
    unstable: Bool[np.ndarray, " counts"]
    strong: Order
    weak: Order
    intervals: dict[str, Float[np.ndarray, "counts 2"]]
    schedule: Schedule
    evaluations: Int[np.ndarray, " counts"] | None = None
    notes: tuple[str, ...] = ()
    weight_error: Float[np.ndarray, " counts"] | None = None

    @property
    def weak_error(self) -> Float[np.ndarray, " counts"]:
        """The sum of the sizes of `mean_error` and `variance_error`, of shape (counts,)."""
        return np.abs(self.mean_error) + np.abs(self.variance_error)

    @property
    def strong_order(self) -> float:
        """The order of `strong_error`. NaN unless `strong.status` is "asymptotic"."""
        return self.strong.value

    @property
    def weak_order(self) -> float:
        """The order of `weak_error`. NaN unless `weak.status` is "asymptotic"."""
        return self.weak.value

    def rows(self) -> list[Row]:
        """The table, in a form that `csv.DictWriter` or a data frame takes.

        Returns:
            One dictionary for each step count. Its local orders are from the count before.
        """
        columns: dict[str, np.ndarray] = {"steps": self.steps}
        if self.evaluations is not None:
            columns["evaluations"] = self.evaluations
        columns |= {
            "strong_error": self.strong_error,
            "local_strong_order": np.append(np.nan, self.strong.local),
            "mean_error": self.mean_error,
            "variance_error": self.variance_error,
            "local_weak_order": np.append(np.nan, self.weak.local),
            "unstable": self.unstable,
        }
        if self.weight_error is not None:
            columns["weight_error"] = self.weight_error
        for name, bounds in self.intervals.items():
            columns[f"{name}_low"], columns[f"{name}_high"] = bounds.T
        return [
            {"solver": self.solver} | {name: values[i].item() for name, values in columns.items()}
            for i in range(len(self.steps))
        ]

    def to_dict(self) -> dict[str, Any]:
        """The study for strict JSON.

        Returns:
            Plain Python values, with None for NaN: the settings, the orders and `rows()`.
        """
        return json_ready(
            {
                "solver": self.solver,
                "schedule": repr(self.schedule),
                "t": self.t,
                "strong_order": self.strong_order,
                "strong_status": self.strong.status,
                "weak_order": self.weak_order,
                "weak_status": self.weak.status,
                "rows": self.rows(),
                "notes": self.notes,
            }
        )

    def __repr__(self) -> str:
        return describe([self])


def describe(studies: list[Study]) -> str:
    """One table for several studies, then each one's orders."""
    headings = {"local_strong_order": "order", "local_weak_order": "weak order", "unstable": ""}
    rows = [
        {headings.get(name, name.replace("_", " ")): value for name, value in row.items()}
        | {"": "unstable" if row["unstable"] else ""}
        for study in studies
        for row in study.rows()
    ]
    lines = [format_table(rows), ""]
    for study in studies:
        where = f"{study.solver} on {study.schedule} at t = {study.t:.4g}"
        lines.append(f"{where}: strong order {study.strong}, weak order {study.weak}")
        lines += study.notes
    return "\n".join(lines)
