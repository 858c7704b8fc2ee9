"""A verdict on this package's own simulation.

The scheme's law is known exactly, so its bias needs no sampling, and the paths are tested against
that law with no tolerance. Only the first paths are kept. A longer run streams its moments.
"""

import dataclasses
from typing import Any

import diffrax
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._core.inputs import MAX_PATHS, Numbers, as_count, as_key, as_state, from_torch
from .._kernel.moments import Progress, stream_moments
from .._kernel.simulate import prepare, run_plan
from .._schedules.base import Schedule
from .._schedules.time_grid import StepsLike, default_times, is_grid, times_up_to
from .._stepping.solvers import Solver, name_of
from ..convergence._bias import steps_needed
from ._report import Report, run_settings
from ._samples import require_concrete, save_times
from ._statistics.evidence import chunks_of, gather_evidence, head_paths
from ._statistics.law import Law, Standard, spacing_of
from ._statistics.verdict import judge

# Not zero, which would hide a wrong mean, and two coordinates, which could share noise.
DEFAULT_X0 = (1.0, -0.5)


def moments(
    schedule: Schedule,
    x0: Numbers | None = None,
    ts: Numbers | None = None,
    *,
    key: PRNGKeyArray,
    paths: int = 65_536,
    steps: StepsLike = 1000,
    solver: Solver = diffrax.Euler(),
    tolerance: float = 0.05,
    false_alarm: float = 1e-6,
    progress: Progress | None = None,
) -> Report:
    """Simulate the SDE, and judge the result against the closed form. It cannot be traced.

    It asks two questions. Is the scheme's exact law within `tolerance` of the closed form? That is
    bias, and needs no sampling. And do the paths follow the scheme's law?

    Unlike `simulate`, it never replaces Euler by `Exact()`, which steps by the closed form and so
    would agree with it whatever the SDE.

    Args:
        schedule: Any process.
        x0: The start, of any shape, by default `(1.0, -0.5)`. Its type sets the precision.
        ts: The sorted times at which to judge, by default `default_times(schedule)`.
        key: One JAX key.
        paths: How many paths to run. Memory does not grow with it.
        steps: A number of equal steps from 0 to the last of `ts`, or rising times that reach it.
        solver: A diffrax solver whose step is affine, or `Exact()`.
        tolerance: The error allowed in the mean and in the std, as a share of σ.
        false_alarm: The most often that correct paths may fail.
        progress: Called with the paths done and their total, in a run too large to keep.

    Returns:
        A `Report`. One that fails on bias has `steps_needed`, and one that is inconclusive has
        `paths_needed`.
    """
    require_concrete(schedule, x0, ts, steps, key)
    x0, ts, steps = map(from_torch, (x0, ts, steps))
    key, paths = as_key(key), as_count(paths, "paths", MAX_PATHS)
    tolerance, false_alarm = float(tolerance), float(false_alarm)
    standard = Standard(
        tolerance, false_alarm, trajectories=True, against_scheme=True, own_simulation=True
    )
    x0 = as_state(DEFAULT_X0 if x0 is None else x0)
    times = save_times(schedule, default_times(schedule) if ts is None else ts)
    kept = min(paths, head_paths(len(times) * x0.size))
    plan = prepare(schedule, x0, times, steps, solver, stable_only=False, ahead_of=(key, kept))
    law, exact = Law.of_scheme(plan, times), Law.exact(schedule, x0, times)
    steps = np.asarray(steps, np.float64) if is_grid(steps) else steps
    settings = run_settings(
        schedule=repr(schedule),
        x0=np.asarray(x0),
        ts=times,
        key=key,
        paths=paths,
        steps=steps,
        solver=name_of(solver),
        dtype=x0.dtype.name,
        backend=jax.default_backend(),
        tolerance=tolerance,
        false_alarm=false_alarm,
    )

    head = np.asarray(run_plan(plan, key, kept))
    with np.errstate(all="ignore"):
        biased = np.abs(law.bias(exact)).max() > tolerance
        longer_run = None
        # More paths cannot undo a bias.
        if paths > len(head) and not biased:
            longer_run = stream_moments(plan, key, paths, progress)
        spacing = spacing_of(head.dtype)
        evidence = gather_evidence(law, len(head), spacing, chunks_of(head), longer_run)
        report = judge(evidence, exact, standard, settings)
        if not biased:
            return report
        bias = law.describe_bias(exact)

    if is_grid(steps):
        taken, kind = f"on the given grid of {len(times_up_to(steps, times[-1])) - 1:,}", " equal"
    else:
        taken, kind = f"with {steps:,}", ""
    try:
        needed = steps_needed(schedule, solver, times, tolerance=tolerance, x0=x0)
        remedy = f"It needs {needed:,}{kind} steps to be within {tolerance:g}σ."
    except ValueError as unreachable:
        needed, remedy = None, str(unreachable)
    message = f"The scheme has too much bias. For {name_of(solver)} {taken} steps, {bias}. {remedy}"
    return dataclasses.replace(
        report,
        verdict="fail",
        message=message,
        cause="bias",
        paths_needed=None,
        steps_needed=needed,
    )


def default_euler_is_within(schedule: Schedule, x0: Any, ts: Numbers, tolerance: float) -> bool:
    """Whether the default takes Euler's steps, and their bias is tolerated from all of `x0`."""
    furthest, times = np.abs(as_state(x0)).max(), save_times(schedule, ts)
    plan = prepare(schedule, furthest, times, None, None)
    bias = Law.of_scheme(plan, times).bias(Law.exact(schedule, furthest, times))
    return not plan.replaced and bool(np.abs(bias).max() <= tolerance)
