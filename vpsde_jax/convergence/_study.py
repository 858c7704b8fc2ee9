"""The result of a convergence study."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from .._core.formatting import Row, format_table, json_ready
from .._schedules.base import Schedule
from ._orders import Order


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
