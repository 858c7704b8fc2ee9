"""A verdict on anyone's samples of the forward process.

This file checks the input and works out the law that the samples should follow. `_statistics` does
the rest: `gather_evidence` reads them, and `judge` tests what was read.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
lazy import diffrax

from .._core.files import SampleFile
from .._core.inputs import Numbers, as_state, from_torch, is_traced, require_real
from .._schedules.base import Schedule, as_save_times
from .._schedules.time_grid import StepsLike, is_grid
from .._stepping.stability import require_resolved, unresolved
from ._comparison import has_own_starts
from ._report import Report, run_settings
from ._statistics.evidence import Slopes, Starts, chunks_of, gather_evidence
from ._statistics.law import Law, Standard, spacing_of
from ._statistics.verdict import judge
lazy from .._kernel.moments import Progress
lazy from .._kernel.simulate import prepare
lazy from .._stepping.solvers import Solver, name_of

_PRECISION_PATHS = 1024  # Enough to tell whether the samples were once in half precision.


def samples(
    samples: Any,
    schedule: Schedule,
    x0: Numbers,
    ts: Numbers,
    *,
    trajectories: bool = False,
    solver: Solver | None = None,
    steps: StepsLike | None = None,
    tolerance: float = 0.05,
    false_alarm: float = 1e-6,
    progress: Progress | None = None,
) -> Report:
    """Judge anyone's samples of the forward process. It cannot be traced.

    They must be within `tolerance` of the closed form or, given `steps`, follow that scheme's law
    exactly. Their noise must be Gaussian, and independent between paths and coordinates.

    Args:
        samples: An array or a PyTorch tensor of shape `(paths, len(ts), *shape)`.
        schedule: The process that they should follow.
        x0: The start, of that `shape`, or one for each path, of shape `(paths, *shape)`.
        ts: The sorted times of the samples, of shape `(times,)`.
        trajectories: Whether each row is one path through time. Its increments are then judged too.
        solver: The scheme's solver, by default Euler. It needs `steps`.
        steps: The scheme's number of equal steps, or its times. Its bias is then reported, and not
            judged.
        tolerance: The error allowed in the mean and in the std, as a share of σ. Against a scheme,
            it is the error that a pass must rule out.
        false_alarm: The most often that correct paths may fail.
        progress: Called with the paths read and their total.

    Returns:
        A `Report`. One that is inconclusive has `paths_needed`.
    """
    require_concrete(samples, schedule, x0, ts, steps)
    samples, x0, ts, steps = map(from_torch, (samples, x0, ts, steps))
    if solver is not None and steps is None:
        raise ValueError("A scheme's law depends on its steps. Pass steps with solver.")
    standard = Standard(float(tolerance), float(false_alarm), trajectories, steps is not None)
    x0, times = as_state(x0, dtype=np.float64), save_times(schedule, ts)
    if not isinstance(samples, SampleFile):
        samples = np.asarray(samples)
        require_real(samples.dtype, "samples")
    starts = None
    if has_own_starts(samples.shape, len(times), x0.shape):
        starts = Starts.of(np.asarray(x0))
        x0 = starts.centre
    law = exact = Law.exact(schedule, x0, times)
    solver_name = None
    if steps is not None:
        law, solver_name = _scheme(schedule, x0, times, steps, solver)
    if starts is not None:
        law = dataclasses.replace(law, reach=np.abs(starts.offsets).max(axis=0))
    if not np.issubdtype(samples.dtype, np.integer) and not _can_judge(law, samples.dtype):
        require_resolved(law.magnitude.max(axis=1), law.std, samples.dtype, law.times)
    settings = run_settings(
        schedule=repr(schedule),
        x0=np.asarray(x0) if starts is None else f"(one row for each path, of shape {x0.shape})",
        ts=times,
        paths=samples.shape[0],
        trajectories=trajectories,
        solver=solver_name,
        steps=np.asarray(steps, np.float64) if is_grid(steps) else steps,
        dtype=samples.dtype.name,
        tolerance=standard.tolerance,
        false_alarm=standard.false_alarm,
    )

    with np.errstate(all="ignore"):
        chunks, slopes = chunks_of(samples, progress), None
        if starts is not None:
            slopes = Slopes.of(chunks_of(samples), starts, law)
            # Left in the paths, even a tolerated error in the factor on x₀ would carry the data's
            # correlations into the noise, and fail the tests of independence.
            error = slopes.factor_error(standard.tolerance if steps is None else 0)
            chunks = starts.moved_to_centre(chunks, law.factor + error * law.std)
        spacing = _spacing_in(samples, law)
        evidence = gather_evidence(law, samples.shape[0], spacing, chunks, slopes=slopes)
        if steps is None:
            return judge(evidence, law, standard, settings)
        return judge(evidence, exact, standard, settings, notes=(_bias_note(law, exact, starts),))


def require_concrete(*inputs: Any) -> None:
    if is_traced(inputs):
        raise ValueError("A verdict cannot be traced. Under jit, vmap or grad, use verify.compare.")


def save_times(schedule: Schedule, ts: Numbers) -> Float[np.ndarray, " times"]:
    return np.asarray(as_save_times(schedule, ts, np.float64))


def _scheme(
    schedule: Schedule, x0: Any, times: np.ndarray, steps: StepsLike, solver: Solver | None
) -> tuple[Law, str]:
    """The scheme's law, and its solver's name."""
    solver = diffrax.Euler() if solver is None else solver
    with jax.enable_x64(True):
        plan = prepare(schedule, x0, times, steps, solver, stable_only=False)
        law = Law.of_scheme(plan, times)
    if not (np.isfinite(law.mean).all() and np.isfinite(law.std).all()):
        raise ValueError(
            f"With these steps, {name_of(solver)} overflows on {schedule}, so no sample can follow "
            "its law. Use more steps, or leave out steps to judge against the closed form."
        )
    return law, name_of(solver)


def _bias_note(law: Law, exact: Law, starts: Starts | None) -> str:
    if starts is not None:
        # Centred data would hide the bias in the mean, so go one std further out.
        offset = np.copysign(starts.std, starts.centre.ravel())
        law, exact = law.started_further(offset), exact.started_further(offset)
    return f"Not judged, the scheme's own bias: {law.describe_bias(exact)}."


def _can_judge(law: Law, dtype: Any) -> bool:
    """Whether rounding to `dtype` leaves enough of the noise."""
    # bfloat16 rounds by σ/6 at the usual first time. The tests allow for that, and rounding by
    # σ/2 still adds only 1% to the std.
    leeway = 4 if np.dtype(dtype).itemsize == 2 else 1
    return not unresolved(law.magnitude.max(axis=1), leeway * law.std, dtype).any()


def _spacing_in(samples: np.ndarray | SampleFile, law: Law) -> float:
    """The samples' relative spacing, allowing that they were once in half precision."""
    head = next(chunks_of(samples))[:_PRECISION_PATHS]
    for narrow in (jnp.bfloat16, np.float16):
        if _can_judge(law, narrow) and (head.astype(narrow) == head).all():
            return spacing_of(narrow)
    return spacing_of(samples.dtype)
