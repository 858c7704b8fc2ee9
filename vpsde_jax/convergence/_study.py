"""The result of a convergence study."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from .._core.formatting import Row, format_table, json_ready
from ._orders import Order


@dataclasses.dataclass(frozen=True, repr=False)
class Study:
    """A solver's errors at time `t`, by step count. Signed errors are scheme minus closed form."""

    solver: str
    t: float
    steps: Int[np.ndarray, " counts"]
    strong_error: Float[np.ndarray, " counts"]
    mean_error: Float[np.ndarray, " counts"]
    variance_error: Float[np.ndarray, " counts"]
    unstable: Bool[np.ndarray, " counts"]
    strong: Order
    weak: Order
    # Low and high bounds for each of the three errors, by name. Empty for an exact study.
    intervals: dict[str, Float[np.ndarray, "counts 2"]]

    @property
    def weak_error(self) -> Float[np.ndarray, " counts"]:
        """|mean_error| + |variance_error|."""
        return np.abs(self.mean_error) + np.abs(self.variance_error)

    @property
    def strong_order(self) -> float:
        """NaN unless `strong.status` is "asymptotic"."""
        return self.strong.value

    @property
    def weak_order(self) -> float:
        """NaN unless `weak.status` is "asymptotic"."""
        return self.weak.value

    def rows(self) -> list[Row]:
        """One row for each step count. Its local orders are from the count before."""
        columns = {
            "steps": self.steps,
            "strong_error": self.strong_error,
            "local_strong_order": np.append(np.nan, self.strong.local),
            "mean_error": self.mean_error,
            "variance_error": self.variance_error,
            "local_weak_order": np.append(np.nan, self.weak.local),
            "unstable": self.unstable,
        }
        for name, bounds in self.intervals.items():
            columns[f"{name}_low"], columns[f"{name}_high"] = bounds.T
        return [
            {"solver": self.solver} | {name: values[i].item() for name, values in columns.items()}
            for i in range(len(self.steps))
        ]

    def to_dict(self) -> dict[str, Any]:
        """Plain values for strict JSON, with None for NaN."""
        return json_ready(
            {
                "solver": self.solver,
                "t": self.t,
                "strong_order": self.strong_order,
                "strong_status": self.strong.status,
                "weak_order": self.weak_order,
                "weak_status": self.weak.status,
                "rows": self.rows(),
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
    orders = (
        f"{s.solver} at t = {s.t:g}: strong order {s.strong}, weak order {s.weak}" for s in studies
    )
    return "\n".join([format_table(rows), "", *orders])
