"""A perfect network, for samplers written in any framework."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..._core.inputs import as_real, is_traced
from ..._laws.mixture import Mixture
from ..._schedules.base import Schedule
from ..._schedules.discrete import Discrete


@dataclasses.dataclass(frozen=True)
class ExactModel:
    """The ideal predictions for data from `mixture`, at states `x` of shape (..., d).

    They take anything NumPy can convert, and return NumPy arrays; under a JAX trace they trace.
    For a `Discrete`, t is an index into the table, and may be fractional. Otherwise it is a time.
    """

    schedule: Schedule
    mixture: Mixture
    t_start: float  # The time of the states that the sampler is given.
    t_end: float

    def noise(self, x: Any, t: Any) -> Any:
        """The ε-prediction."""
        return self._predict(Mixture.predict_noise, x, t)

    def x0(self, x: Any, t: Any) -> Any:
        """The x₀-prediction."""
        return self._predict(Mixture.predict_x0, x, t)

    def velocity(self, x: Any, t: Any) -> Any:
        """The v-prediction, αε - σx₀."""
        return self._predict(Mixture.predict_velocity, x, t)

    def score(self, x: Any, t: Any) -> Any:
        """∇ log p_t(x)."""
        return self._predict(Mixture.predict_score, x, t)

    def _predict(self, method: Callable[..., jax.Array], x: Any, t: Any) -> Any:
        t = as_real(t, "t", np.float64)
        if isinstance(self.schedule, Discrete):
            t = (t + 1) / len(self.schedule.times)
        result = method(self.mixture, self.schedule, x, t)
        return result if is_traced(result) else np.array(result)
