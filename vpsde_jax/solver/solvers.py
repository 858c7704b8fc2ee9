"""`Exact`, and what this package needs to know about diffrax's solvers."""

import dataclasses
from typing import Any, ClassVar

import diffrax
import jax.numpy as jnp

from ..numerics import safe_sqrt

Solver = diffrax.AbstractSolver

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
    """Steps by the closed-form transition, so any grid gives the exact law."""

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Any] = diffrax.LocalLinearInterpolation

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> None:
        return None

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        forward, _ = args
        dt, increment = terms.contr(t0, t1)
        decay = forward.schedule.gamma_between(t0, t1).astype(y0.dtype)
        scale = safe_sqrt(-jnp.expm1(-2 * decay) / jnp.where(dt > 0, dt, 1))
        y1 = y0 + (jnp.expm1(-decay) * (forward.origin + y0) + scale * increment)
        return y1, None, {"y0": y0, "y1": y1}, None, diffrax.RESULTS.successful

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)


def name_of(solver: Solver) -> str:
    return type(solver).__name__


def levy_area_of(solver: Solver) -> Any:
    """The kind of Brownian increment that the solver reads."""
    if isinstance(solver, diffrax.AbstractWrappedSolver):
        return levy_area_of(solver.solver)
    needed = getattr(solver, "minimal_levy_area", diffrax.BrownianIncrement)
    if issubclass(needed, diffrax.AbstractSpaceTimeLevyArea):
        return diffrax.SpaceTimeLevyArea
    return diffrax.BrownianIncrement


def require_solver(solver: Any) -> None:
    """Refuse what cannot integrate an SDE of this form."""
    if not isinstance(solver, diffrax.AbstractSolver):
        raise ValueError(f"solver must be an instance, such as diffrax.Heun(), not {solver!r}.")
    if isinstance(solver, _FOR_OTHER_EQUATIONS):
        raise ValueError(
            f"{name_of(solver)} is for equations of another form. Use Euler, Heun or ShARK."
        )


def require_fixed_step(solver: Any) -> None:
    """Refuse a solver that needs a step-size controller."""
    require_solver(solver)
    if isinstance(solver, diffrax.AbstractWrappedSolver):
        raise ValueError(
            f"{name_of(solver)} steps off the grid. Pass the solver that it wraps, or use "
            "solve_path with a stepsize_controller."
        )
    if isinstance(solver, diffrax.AbstractImplicitSolver):
        tolerances = (solver.root_finder.rtol, solver.root_finder.atol)
        if not all(isinstance(tolerance, int | float) for tolerance in tolerances):
            raise ValueError(
                f"With fixed steps, {name_of(solver)} needs its own tolerances. Pass "
                "root_finder=diffrax.VeryChord(rtol=..., atol=...), or use an explicit solver."
            )


def stateful_error(solver: Solver) -> ValueError:
    return ValueError(
        f"{name_of(solver)} carries state from step to step, so it has no table of independent "
        "steps. Use solve_path, under jax.vmap for many paths, or a one-step solver such as Heun."
    )


def require_one_step(solver: Any) -> None:
    """Refuse a solver whose step is not a function of the state and the noise alone."""
    require_fixed_step(solver)
    if isinstance(solver, _STATEFUL):
        raise stateful_error(solver)


def differentiable_both_ways(solver: Solver) -> Solver:
    """diffrax's default loop over Runge-Kutta stages has no forward mode."""
    if isinstance(solver, diffrax.AbstractRungeKutta):
        return dataclasses.replace(solver, scan_kind="bounded")
    if isinstance(solver, diffrax.AbstractSRK):
        return dataclasses.replace(solver, scan_kind="lax")
    return solver
