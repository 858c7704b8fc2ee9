"""Solvers as users write them, and the route that takes any of them."""

from collections.abc import Callable
from typing import ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import vpsde_jax as vp


def path_by_path(schedule, x0, ts, *, key, paths, **options):
    """What `simulate` promises to return."""
    keys = jax.random.split(key, paths)
    return np.stack([vp.solve_path(schedule, x0, ts, key=own, **options) for own in keys])


class OneStep(diffrax.AbstractItoSolver):
    """`rule(y, f, noise, h)` is the new state. f(y) is the drift in the middle of the step."""

    rule: Callable
    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def init(self, terms, t0, t1, y0, args):
        return None

    def step(self, terms, t0, t1, y0, args, solver_state, made_jump):
        drift, diffusion = terms.terms
        middle = (t0 + t1) / 2
        noise = diffusion.vf_prod(middle, y0, args, diffusion.contr(t0, t1))
        y1 = self.rule(y0, lambda y: drift.vf(middle, y, args), noise, t1 - t0)
        return y1, None, {"y0": y0, "y1": y1}, None, diffrax.RESULTS.successful

    def func(self, terms, t0, y0, args):
        return terms.vf(t0, y0, args)


def exponential_midpoint(y, f, noise, h):
    rate = f(jnp.ones_like(y))
    return jnp.exp(rate * h) * y + jnp.exp(rate * h / 2) * noise


def theta_half(y, f, noise, h):
    return ((1 + f(1.0) * h / 2) * y + noise) / (1 - f(1.0) * h / 2)


def by_jacobian(y, f, noise, h):
    return jnp.linalg.solve(jnp.eye(len(y)) - h * jax.jacfwd(f)(y), y + noise)


def euler(y, f, noise, h):
    return y + h * f(y) + noise


class Wrapped(diffrax.AbstractWrappedSolver, diffrax.AbstractItoSolver):
    """Another solver, with `after` applied to each result."""

    solver: diffrax.AbstractSolver
    after: Callable
    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def init(self, *problem):
        return self.solver.init(*problem)

    def step(self, *problem):
        y1, *rest = self.solver.step(*problem)
        return self.after(y1), *rest

    def func(self, *problem):
        return self.solver.func(*problem)


class Momentum(diffrax.Euler):
    """Adds half of the last step's change."""

    def init(self, terms, t0, t1, y0, args):
        return y0

    def step(self, terms, t0, t1, y0, args, previous, made_jump):
        y1, error, dense, _, result = super().step(terms, t0, t1, y0, args, None, made_jump)
        return y1 + (y0 - previous) / 2, error, dense, y0, result


class TwoHalves(diffrax.Euler):
    def step(self, terms, t0, t1, y0, args, state, made_jump):
        middle = (t0 + t1) / 2
        y = super().step(terms, t0, middle, y0, args, state, made_jump)[0]
        return super().step(terms, middle, t1, y, args, state, made_jump)
