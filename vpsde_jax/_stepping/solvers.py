"""Solvers: the exact one, the checks on a user's choice, and one step of any of them.

A `Stepper` is a solver that has passed the checks. It takes a step with noise that the caller
supplies, which is how a table is read and how a path gets the kernel's noise.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core.compiling import UserCode, numpy_promotion
from .._core.inputs import float_dtype
from .._core.numerics import differentiated_as, epsilon, nan_unless, safe_sqrt
from .._core.snapshot import fingerprint
from .._core.workarounds import with_forward_mode
from .._schedules.processes import Linear
from .brownian import scaled_increment
from .terms import Forward, Process, Span, make_terms

Solver = diffrax.AbstractSolver
# `normals(0)` is a step's standard normal for W, and `normals(1)` the one for H.
Normals = Callable[[int], Float[Array, "*shape"]]

_STATEFUL = (diffrax.ReversibleHeun, diffrax.LeapfrogMidpoint)
_FOR_OTHER_EQUATIONS = (
    diffrax.AbstractFosterLangevinSRK,
    diffrax.SemiImplicitEuler,
    diffrax.KenCarp3,
    diffrax.KenCarp4,
    diffrax.KenCarp5,
    diffrax.Sil3,
)


class Exact(diffrax.AbstractItoSolver):
    """Steps by the closed-form transition, so any grid gives the exact law.

    Pass it as `solver` to this package's functions of the forward process. It can cross an infinite
    β. It reads the schedule from them, so it cannot solve other equations.
    """

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Any] = diffrax.LocalLinearInterpolation

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> None:
        return None

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        forward, _ = args
        schedule = forward.schedule
        dt, increment = terms.contr(t0, t1)
        law = schedule.map_between(t0, t1)
        growth, variance = law.growth, law.variance
        if not schedule.smooth:
            # Two steps that meet at a jump in β must give their shared end the same slope.
            decay = lax.stop_gradient(law.factor) * (schedule.gamma(t1) - schedule.gamma(t0))
            growth = differentiated_as(-decay, growth)
            plain = schedule.variance(t1) - (1 + growth) ** 2 * schedule.variance(t0)
            variance = differentiated_as(plain, variance)
        scale = safe_sqrt(variance / jnp.where(dt > 0, dt, 1))
        y1 = y0 + (growth * (forward.origin + y0) + scale * increment)
        return y1, None, {"y0": y0, "y1": y1}, None, diffrax.RESULTS.successful

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)


class Stepper(eqx.Module):
    """A solver whose step is diffrax's or this package's, and so is known to be affine."""

    solver: Solver

    @property
    def name(self) -> str:
        return name_of(self.solver)

    @property
    def is_exact(self) -> bool:
        return type(self.solver) is Exact

    @property
    def streams(self) -> int:
        """How many standard normals a step takes in each coordinate."""
        return 2 if levy_area_of(self.solver) is diffrax.SpaceTimeLevyArea else 1

    def init(self, process: Process, span: Span, x: Array, normals: Normals | None) -> Any:
        """The solver's own state before its first step."""
        return self.solver.init(self.terms(span, normals), *span, x, (process, span))

    def step(
        self, process: Process, span: Span, x: Array, normals: Normals | None, state: Any
    ) -> tuple[Array, Any, diffrax.RESULTS]:
        """The new x, the solver's new state, and its result. An empty step changes nothing."""
        # Declaring a jump stops a solver from reusing the last step's β, which may have jumped.
        moved, _, _, new_state, result = self.solver.step(
            self.terms(span, normals), *span, x, (process, span), state, True
        )
        moved, new_state = jax.tree.map(
            lambda new, old: jnp.where(span[1] > span[0], new, old), (moved, new_state), (x, state)
        )
        return moved, new_state, result

    def terms(self, span: Span, normals: Normals | None) -> diffrax.AbstractTerm:
        """The terms of one step. With no `normals`, only the drift acts."""
        if normals is None:
            return make_terms(None)
        t0, t1 = span

        def control(start: Array, end: Array, use_levy: bool = False, **_: Any) -> Any:
            # The noise over a part of the step is not known, so asking for it gives NaN.
            rounding = jnp.minimum(4 * epsilon(t1) * jnp.abs(t1), jnp.abs(t1 - t0) / 4)
            whole = jnp.abs(start - t0) + jnp.abs(end - t1) <= rounding
            streams = range(self.streams if use_levy else 1)
            increment = scaled_increment(nan_unless(whole, t1 - t0), list(map(normals, streams)))
            return increment if use_levy else increment.W

        return make_terms(control)


class DefaultStepper(Stepper):
    """Euler, which `make_scheme` replaces by `Exact` where it is not accurate."""


class CustomStepper(Stepper, UserCode):
    """A solver with a step of its own, of which nothing is assumed."""

    shape: tuple[int, ...] = eqx.field(static=True)  # Of the states that it is given.
    # Changes with anything that the step reads, so that no old compilation is reused.
    version: Hashable = eqx.field(static=True)


def as_stepper(
    solver: Any, shape: tuple[int, ...], controller: Any = None, noisy: bool = True
) -> Stepper:
    """Refuse a solver that cannot step states of `shape`, under `controller` or in fixed steps."""
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be an instance, such as diffrax.Heun(), not {solver!r}.")
    if isinstance(solver, _FOR_OTHER_EQUATIONS):
        raise ValueError(
            f"{name_of(solver)} is for equations of another form. Use Euler, Heun or ShARK."
        )
    parts = _nested(solver)
    lacks_tolerances = any(map(_lacks_tolerances, parts))
    if controller is not None:
        _require_adaptive(solver, controller)
    elif isinstance(solver, diffrax.HalfSolver):
        raise ValueError(
            "HalfSolver steps off the grid. Pass the solver that it wraps, or use solve_path with "
            "a stepsize_controller."
        )
    elif lacks_tolerances:
        raise ValueError(
            f"With fixed steps, {name_of(solver)} needs its own tolerances. Pass "
            "root_finder=diffrax.VeryChord(rtol=..., atol=...), or use an explicit solver."
        )
    if not any(_has_custom_code(type(part)) for part in parts):
        return Stepper(solver)
    # Without tolerances a step cannot be traced alone, so its version equals no other.
    version = object() if lacks_tolerances else _fingerprint_of_step(solver, shape, noisy)
    return CustomStepper(solver, shape, version)


def as_one_step_stepper(solver: Any, shape: tuple[int, ...]) -> Stepper:
    """For a table: also refuse a solver whose step is known to depend on earlier steps."""
    if isinstance(solver, _STATEFUL):
        raise ValueError(
            f"{name_of(solver)} carries state from step to step, so it has no table of independent "
            "steps. Use solve_path, under jax.vmap for many paths, or a one-step solver such as "
            "Heun."
        )
    return as_stepper(solver, solver_shape(shape))


def _require_adaptive(solver: Solver, controller: Any) -> None:
    """Refuse a controller that is not adaptive, or a solver that gives it no error estimate."""
    if not isinstance(controller, diffrax.AbstractAdaptiveStepSizeController):
        raise ValueError(
            "stepsize_controller must be adaptive, such as diffrax.PIDController. For fixed "
            "steps, leave it out and pass steps."
        )
    # Stochastic Runge-Kutta solvers have an estimate without being an AbstractAdaptiveSolver.
    embedded = getattr(getattr(solver, "tableau", None), "b_error", None) is not None
    if not (embedded or isinstance(solver, diffrax.AbstractAdaptiveSolver)):
        raise ValueError(
            f"{name_of(solver)} has no error estimate for a stepsize_controller to use. Pass "
            "solver=diffrax.Heun() or diffrax.ShARK()."
        )


def _fingerprint_of_step(solver: Solver, shape: tuple[int, ...], noisy: bool) -> Hashable:
    """The operations of one step, as they are now. The solver's arrays stay arguments."""
    arrays, rest = eqx.partition(solver, eqx.is_array)

    @numpy_promotion()
    def step(arrays: Any, span: Span, x: Array) -> Array:
        stepper = with_forward_mode(Stepper(eqx.combine(arrays, rest)))
        problem = (Forward(Linear()), span, x, (lambda _: x) if noisy else None)
        return stepper.step(*problem, stepper.init(*problem))[0]

    time, state = (jax.ShapeDtypeStruct(s, float_dtype()) for s in ((), shape))
    return fingerprint(step, arrays, (time, time), state)


def solver_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A solver is given a number, or a flat vector."""
    return (math.prod(shape),) if shape else ()


def name_of(solver: Solver) -> str:
    return type(solver).__name__


def levy_area_of(solver: Solver) -> Any:
    """The kind of Brownian increment that the solver, or any solver inside it, reads."""
    needs = (getattr(s, "minimal_levy_area", diffrax.BrownianIncrement) for s in _nested(solver))
    if any(issubclass(needed, diffrax.AbstractSpaceTimeLevyArea) for needed in needs):
        return diffrax.SpaceTimeLevyArea
    return diffrax.BrownianIncrement


def _nested(solver: Solver) -> list[Solver]:
    """The solver, and all the solvers that it holds."""
    leaves = jax.tree.leaves(list(vars(solver).values()), lambda node: isinstance(node, Solver))
    held = (leaf for leaf in leaves if isinstance(leaf, Solver))
    return [solver, *(each for inner in held for each in _nested(inner))]


def _has_custom_code(kind: type) -> bool:
    """Whether a class from outside diffrax and this package has a say in the step."""
    return any(
        vars(base).keys() & {"init", "step", "func"}
        for base in kind.__mro__
        if not base.__module__.startswith(("diffrax.", "vpsde_jax."))
    )


def _lacks_tolerances(solver: Solver) -> bool:
    """By default, an implicit solver's root finder takes its tolerances from the controller."""
    finder = getattr(solver, "root_finder", None)
    tolerances = () if finder is None else (finder.rtol, finder.atol)
    return not all(isinstance(tolerance, int | float) for tolerance in tolerances)
