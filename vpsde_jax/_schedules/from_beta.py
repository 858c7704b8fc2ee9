"""A schedule from any β(t), with γ by quadrature."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from .._core.compiling import compiled
from .._core.inputs import Numbers, as_finite, first_index
from .._core.numerics import epsilon, nan_unless
from .base import VariancePreserving
from .quadrature import gauss, graded_mesh, integrate, lobatto
from .user_function import UserFunction, UserSchedule

_ACCURACY = 1e-8  # Of γ(t_max). A β that the mesh cannot integrate this well is refused.
_NODES = 8
_PROBES_PER_PANEL = 128  # With 8 nodes each, the check sees a spike as narrow as 1e-6·t_max.


class FromBeta(UserSchedule, VariancePreserving):
    """The variance-preserving schedule with β = fn(t), whose γ is found by quadrature.

    Args:
        fn: Maps one time to β with `jax.numpy`, and may be a pytree.
        t_max: The last time, a positive scalar.
        knots: The times at which β jumps or bends sharply.

    Raises:
        ValueError: If β is negative or not finite, or cannot be integrated accurately.
    """

    _knots: Float[Array, " knots"]

    def __init__(self, fn: UserFunction, t_max: ArrayLike = 1.0, *, knots: Numbers = ()):
        super().__init__(fn, t_max)
        self._knots = self.checked_times(as_finite(knots, "knots", float).ravel(), "knots", float)

    @property
    def knots(self) -> Float[Any, " knots"]:
        return self._knots

    def _rate(self, t: Array) -> Array:
        return self._values(t)[0]

    def _beta(self, t: Array) -> Array:
        beta = self._rate(t)
        return nan_unless(beta >= 0, beta)

    def _gamma(self, t: Array) -> Array:
        edges = self._edges(t.dtype)
        panels = integrate(self._beta, edges[:-1], edges[1:], gauss(_NODES))
        totals = jnp.cumulative_sum(panels, include_initial=True)
        panel = jnp.clip(jnp.searchsorted(edges, t, side="right") - 1, 0, len(panels) - 1)
        return (totals[panel] + integrate(self._beta, edges[panel], t, gauss(_NODES))) / 2

    def _passes_quick_check(self) -> Bool[Array, ""]:
        edges = self._edges(self.t_max.dtype)
        panels = integrate(self._beta, edges[:-1], edges[1:], gauss(_NODES))
        error = jnp.sum(jnp.abs(panels - self._second_opinion(edges)))
        return error <= max(_ACCURACY, 30 * epsilon(edges)) * panels.sum()

    def _edges(self, dtype: Any) -> Float[Array, " edges"]:
        edges = jnp.asarray(graded_mesh(), dtype) * lax.stop_gradient(self.t_max)
        return jnp.sort(jnp.concatenate([edges, self._knots])) if self._knots.size else edges

    def _second_opinion(self, edges: Float[Array, " edges"]) -> Float[Array, " edges-1"]:
        """Each panel by a rule that reaches its ends, where a jump could hide from Gauss's."""
        # A knot may be a float32 rounding away from the jump that it names.
        rounding = (
            jnp.where(jnp.isin(edges, self._knots), float(np.finfo("f4").eps), epsilon(edges))
            * edges
        )
        half = jnp.diff(edges) / 2
        start = edges[:-1] + jnp.minimum(2 * rounding[:-1], half)
        end = edges[1:] - jnp.minimum(2 * rounding[1:], half)

        def inside(t: Array) -> Array:
            return self._rate(jnp.clip(t, start, end))

        return integrate(inside, edges[:-1], edges[1:], lobatto(_NODES + 1))

    def _check_values(self, name: str) -> None:
        times, betas, edges, errors, total = map(np.asarray, self._inspect())
        if not (usable := (betas >= 0) & np.isfinite(betas)).all():
            worst = first_index(~usable)
            raise ValueError(
                f"β({times[worst]:.6g}) = {betas[worst]:g}, and β cannot be negative, NaN or "
                "infinite. For a β that is infinite at an end, shorten t_max or use FromAlphaBar."
            )
        if not errors.sum() <= _ACCURACY * total:
            raise ValueError(
                f"The β of {name} cannot be integrated accurately near "
                f"t = {edges[np.argmax(errors)]:.4g}: it "
                "has a jump, a spike or a singular end there, or fn rounds to float32. Pass the "
                "times of jumps as knots=[...], or give the integral with FromAlphaBar."
            )

    @compiled
    def _inspect(self) -> tuple[Array, ...]:
        """β at a million times, and how far each panel's integral is from two other estimates."""
        edges = self._edges(float)
        fine = edges[:-1, None] + jnp.diff(edges)[:, None] * np.linspace(
            0, 1, _PROBES_PER_PANEL + 1
        )
        panels = integrate(self._rate, edges[:-1], edges[1:], gauss(_NODES))
        finer = integrate(self._rate, fine[:, :-1], fine[:, 1:], gauss(_NODES)).sum(axis=1)
        errors = jnp.maximum(abs(panels - finer), abs(panels - self._second_opinion(edges)))
        return fine, self._rate(fine), edges, errors, finer.sum()
