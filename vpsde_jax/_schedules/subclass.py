"""A user's subclass of `Schedule`, made unable to contradict itself.

Its `gamma` and `sigma` become the functions of a schedule that derives all else from them, and
that schedule answers every call.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.compiling import numpy_promotion
from .._core.inputs import first_index, is_traced
from .base import USER_SUBCLASS_HOOKS, Schedule, VariancePreserving
from .from_alpha_sigma import FromAlphaSigma
from .from_signal import FromSignal
from .user_function import UserSchedule

_DERIVED = (
    *("alpha", "alpha_bar", "variance", "diffusion", "log_snr", "integrating_factor"),
    *("gamma_between", "time_at", "map_to", "map_between", "rates", "velocity_weights"),
    "preserves_variance",
)
_DEFINING = ("gamma", "sigma", "beta")
_BETA_TOLERANCE = 1e-4  # Relative. Either function may round to float32.

# The schedule whose own functions are running. They may call each other, and `alpha`.
_running: contextvars.ContextVar[Schedule | None] = contextvars.ContextVar("running", default=None)


class _StandIn(UserSchedule):
    _knots: Float[Any, " knots"]

    def __init__(self, owner: Schedule, *functions: Callable[[Array], Any]):
        self._hold(functions, owner.t_max)
        self._knots = owner.knots

    @property
    def knots(self) -> Float[Any, " knots"]:
        return self._knots

    def _check(self) -> None:
        """One is made for every call. The thorough check runs when its owner is made."""

    def _gamma_of(self, values: Array) -> Array:
        return values[0]

    def _gamma_rounding(self, t: Array) -> float:
        return 0.0


class _FromGamma(_StandIn, FromSignal, VariancePreserving):
    def __init__(self, owner: Schedule, gamma: Callable[[Array], Any]):
        _StandIn.__init__(self, owner, gamma)


class _FromGammaAndSigma(_StandIn, FromAlphaSigma):
    def __init__(self, owner: Schedule, *functions: Callable[[Array], Any]):
        _StandIn.__init__(self, owner, *functions)


def _adopt(cls: Any) -> None:
    """Refuse what could disagree with the rest, and route the class's calls through a stand-in."""
    built_in = any(c.__module__.startswith("vpsde_jax.") and c is not Schedule for c in cls.__mro__)
    for name in (*_DERIVED, *(_DEFINING if built_in else ())):
        if name in vars(cls):
            raise TypeError(
                f"{cls.__name__} defines {name}, which could disagree with the rest of the "
                "schedule. Subclass Schedule itself, and define only t_max, gamma(t) = -log α and, "
                "unless α² + σ² = 1, sigma(t). Or use FromAlphaSigma."
            )
    if built_in:
        return
    own = {name: vars(cls)[name] for name in _DEFINING if name in vars(cls)}
    cls._own = own = getattr(cls, "_own", {}) | own
    cls.preserves_variance = "sigma" not in own
    cls.as_of_now, cls._check = _as_of_now, _check
    inside = own | {
        "alpha": lambda self, t: jnp.exp(-self.gamma(t)),
        "alpha_bar": lambda self, t: jnp.exp(-2 * self.gamma(t)),
    }
    for name, function in inside.items():
        setattr(cls, name, _routed(name, function))


def _routed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(getattr(Schedule, name))
    def method(self: Schedule, t: Any) -> Any:
        return (function if _running.get() is self else getattr(Schedule, name))(self, t)

    return method


def _own_function(schedule: Any, name: str) -> Callable[[Array], Any]:
    def function(t: Array) -> Any:
        token = _running.set(schedule)
        try:
            return jnp.where(schedule.admissible(), schedule._own[name](schedule, t), jnp.nan)
        finally:
            _running.reset(token)

    function.__name__ = f"{type(schedule).__name__}.{name}"
    return function


def _stand_in(schedule: Any) -> UserSchedule:
    if "gamma" not in schedule._own or _running.get() is schedule:
        raise TypeError(
            f"{type(schedule).__name__} must define gamma(t) = -log α, and neither that nor sigma "
            "may use what is derived from them, but for alpha. To give β alone, use FromBeta."
        )
    gamma = _own_function(schedule, "gamma")
    if schedule.preserves_variance:
        return _FromGamma(schedule, gamma)
    return _FromGammaAndSigma(schedule, gamma, _own_function(schedule, "sigma"))


def _as_of_now(schedule: Schedule) -> Schedule:
    return _stand_in(schedule).as_of_now()


def _check(schedule: Any) -> None:
    stand_in = _stand_in(schedule)
    stand_in.require_sound()
    if "beta" not in schedule._own or is_traced(schedule):
        return
    with jax.core.eval_context(), jax.enable_x64(True), numpy_promotion():
        # Off every round number, at which β might jump.
        times = (np.arange(997) + 0.5**0.5) / 997 * float(schedule.t_max)
        given, due = jax.vmap(_own_function(schedule, "beta"))(times), stand_in.beta(times)
        if is_traced(given, due):
            return
        wrong = ~np.isclose(given, due, _BETA_TOLERANCE, _BETA_TOLERANCE)
        if wrong.any():
            at = first_index(wrong)
            raise ValueError(
                f"{type(schedule).__name__}'s beta is {given[at]:g} at t = {times[at]:g}, where "
                f"twice the slope of its gamma is {due[at]:g}. Correct gamma, or delete beta."
            )


USER_SUBCLASS_HOOKS.append(_adopt)
