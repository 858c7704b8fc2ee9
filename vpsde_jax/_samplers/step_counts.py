"""The step counts at which a sampler is run, and what it is given for each."""

from typing import Any

import numpy as np

from .._core.inputs import MAX_STEPS, as_count, as_finite

# 7, 13 and 30 do not divide 1000, which is where fixed strides go wrong.
DEFAULT_COUNTS = (4, 7, 13, 20, 30, 50)


class StepCounts:
    """The caller's `steps`: none, counts, or arrays of times."""

    def __init__(self, steps: Any, entries: int | None):
        self.chosen_by_caller = steps is not None
        self.most = entries or MAX_STEPS
        self._grids: dict[int, np.ndarray] = {}
        if steps is None:
            self.judged = self.within_table(DEFAULT_COUNTS)
            return
        items = list(steps) if isinstance(steps, list | tuple) or np.ndim(steps) else [steps]
        if not items:
            raise ValueError("steps is empty. Give at least one step count.")
        if _is_one_grid(items):
            items = [steps]
        if all(np.ndim(item) == 0 for item in items):
            self.judged = sorted({as_count(item, "steps", MAX_STEPS) for item in items})
            return
        for item in items:
            if as_finite(item, "steps", np.float64).ndim != 1 or len(item) < 2:
                raise ValueError(
                    "steps must hold either counts or arrays of two or more times, but has an "
                    f"entry of shape {np.shape(item)}."
                )
            if len(item) - 1 in self._grids:
                raise ValueError(
                    f"Two arrays in steps have {len(item)} times. Judge them in separate calls."
                )
            self._grids[len(item) - 1] = np.asarray(item)
        self.judged = sorted(self._grids)

    def within_table(self, counts: tuple[int, ...]) -> list[int]:
        return sorted({min(count, self.most) for count in counts})

    def argument(self, count: int) -> Any:
        """The count, or if the caller gave times, that many steps spaced as the finest array is."""
        if not self._grids:
            return count
        if count in self._grids:
            return self._grids[count].copy()
        finest = max(self._grids)
        model = self._grids[finest]
        times = np.interp(np.linspace(0, finest, count + 1), np.arange(finest + 1), model)
        return (times.round() if model.dtype.kind in "iu" else times).astype(model.dtype)


def _is_one_grid(items: list[Any]) -> bool:
    numbers = len(items) > 1 and all(np.ndim(item) == 0 for item in items)
    return numbers and np.asarray(items).dtype.kind == "f"
