"""Simulate dx = -½β(t)x dt + √β(t) dw, compute its exact law, and verify that they agree."""

from ._version import __version__ as __version__

# Importing lazily keeps JAX out of `vpsde --help`.
lazy from . import convergence, ddpm, plot, reverse, samplers, verify
lazy from ._kernel.moments import estimate_moments
lazy from ._kernel.simulate import simulate
lazy from ._laws.closed_form import Gaussian, autocovariance, bridge, marginal, transition
lazy from ._laws.mixture import Mixture
lazy from ._laws.moments import Moments
lazy from ._schedules.base import Schedule
lazy from ._schedules.diffusers_config import from_diffusers
lazy from ._schedules.discrete import Discrete
lazy from ._schedules.processes import (
    EDM,
    VE,
    Cosine,
    FromAlphaBar,
    FromAlphaSigma,
    FromBeta,
    FromLogSNR,
    Linear,
    RectifiedFlow,
    ScaledLinear,
    Sigmoid,
    SubVP,
    Unscaled,
)
lazy from ._schedules.time_grid import default_times, time_grid
lazy from ._stepping.brownian import GridBrownianPath
lazy from ._stepping.path import solve_path
lazy from ._stepping.scheme import scheme_marginal
lazy from ._stepping.solvers import Exact
lazy from .verify._report import Report

__all__ = [
    "Cosine",
    "Discrete",
    "EDM",
    "Exact",
    "FromAlphaBar",
    "FromAlphaSigma",
    "FromBeta",
    "FromLogSNR",
    "Gaussian",
    "GridBrownianPath",
    "Linear",
    "Mixture",
    "Moments",
    "RectifiedFlow",
    "Report",
    "ScaledLinear",
    "Schedule",
    "Sigmoid",
    "SubVP",
    "Unscaled",
    "VE",
    "autocovariance",
    "bridge",
    "convergence",
    "ddpm",
    "default_times",
    "estimate_moments",
    "from_diffusers",
    "marginal",
    "plot",
    "reverse",
    "samplers",
    "scheme_marginal",
    "simulate",
    "solve_path",
    "time_grid",
    "transition",
    "verify",
]
