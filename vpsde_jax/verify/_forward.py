"""Verdicts on the forward process: this package's simulation, or anyone's samples."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from .._core.host_arrays import from_torch
from .._core.inputs import (
    MAX_PATHS,
    Numbers,
    as_count,
    as_key,
    as_state,
    is_traced,
    require_real,
)
from .._files.sample_file import SampleFile
from .._kernel.moments import Progress, stream_moments
from .._kernel.simulate import prepare, run_plan
from .._schedules.base import Schedule, as_save_times
from .._schedules.default_times import default_times
from .._schedules.time_grid import StepsLike, is_grid, times_up_to
from .._stepping.resolution import require_resolved, unresolved
from .._stepping.solvers import Solver, name_of
from ..convergence._bias import steps_needed
from ._comparison import has_own_starts
from ._report import Report, run_settings
from ._statistics.evidence import CHUNK_NUMBERS, Evidence, NonFinite, gather_evidence, head_paths
from ._statistics.law import Law, spacing_of
from ._statistics.starts import Starts
from ._statistics.verdict import Standard, judge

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
    """Simulate, and ask two questions.

    Is the scheme's exact law within `tolerance` of the closed form? That is bias, and needs no
    sampling. Do the paths follow the scheme's law? That fails by chance at most `false_alarm` of
    the time. `steps` is a number of equal steps, or the times to step to.
    """
    _require_concrete(schedule, x0, ts, steps, key)
    x0, ts, steps = map(from_torch, (x0, ts, steps))
    key, paths = as_key(key), as_count(paths, "paths", MAX_PATHS)
    standard = Standard(
        float(tolerance),
        float(false_alarm),
        trajectories=True,
        against_scheme=True,
        own_simulation=True,
    )
    x0 = as_state(DEFAULT_X0 if x0 is None else x0)
    times = _times(schedule, default_times(schedule) if ts is None else ts)
    plan = prepare(schedule, x0, times, steps, solver, stable_only=False)
    law = Law.of_scheme(plan, times)
    exact = Law.exact(schedule, x0, times)
    settings = _settings(
        schedule,
        x0,
        times,
        standard,
        key=key,
        paths=paths,
        steps=steps,
        solver=name_of(solver),
        dtype=x0.dtype.name,
        backend=jax.default_backend(),
    )

    head = np.asarray(run_plan(plan, key, min(paths, head_paths(law.mean.size))))
    with np.errstate(all="ignore"):
        bias = np.nan_to_num(law.bias(exact), nan=np.inf, posinf=np.inf, neginf=-np.inf)
        biased = np.abs(bias).max() > tolerance
        longer_run = None
        # More paths cannot undo a bias.
        if paths > len(head) and not biased:
            longer_run = stream_moments(plan, key, paths, progress)
        chunks = _chunks(head, law, None)
        evidence = gather_evidence(law, len(head), spacing_of(head.dtype), chunks, longer_run)
        report = judge(evidence, exact, standard, settings)
    if biased:
        return _failed_on_bias(
            report, _describe_bias(bias, law), schedule, solver, x0, times, tolerance
        )
    return report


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
    """Judge samples of shape `(paths, len(ts), *x0.shape)`, as an array or a PyTorch tensor.

    They must be within `tolerance` of the closed form or, given `steps` and `solver` (by default
    Euler), follow that scheme's law exactly. With `trajectories`, each row must be one path.

    `x0` may instead have one row for each path. Each path is then judged against its own start.
    """
    _require_concrete(samples, schedule, x0, ts, steps)
    samples, x0, ts, steps = map(from_torch, (samples, x0, ts, steps))
    if solver is not None and steps is None:
        raise ValueError("A scheme's law depends on its steps. Pass steps with solver.")
    standard = Standard(
        float(tolerance),
        float(false_alarm),
        trajectories=trajectories,
        against_scheme=steps is not None,
    )
    x0, times = as_state(x0, dtype=np.float64), _times(schedule, ts)
    if not isinstance(samples, SampleFile):
        samples = np.asarray(samples)
        require_real(samples.dtype, "samples")
    starts = (
        Starts.of(np.asarray(x0)) if has_own_starts(samples.shape, len(times), x0.shape) else None
    )
    centre = x0 if starts is None else starts.centre
    law = exact = Law.exact(schedule, centre, times)
    if steps is not None:
        solver = diffrax.Euler() if solver is None else solver
        with jax.enable_x64(True):
            plan = prepare(schedule, centre, times, steps, solver, stable_only=False)
            law = Law.of_scheme(plan, times)
    if starts is not None:
        law = dataclasses.replace(law, reach=np.abs(starts.offsets).max(axis=0))
    if not np.issubdtype(samples.dtype, np.integer) and not _can_judge(law, samples.dtype):
        require_resolved(law.magnitude.max(axis=1), law.std, samples.dtype, law.times)
    settings = _settings(
        schedule,
        x0 if starts is None else f"(one row for each path, of shape {centre.shape})",
        times,
        standard,
        paths=samples.shape[0],
        trajectories=trajectories,
        solver=solver and name_of(solver),
        steps=steps,
        dtype=samples.dtype.name,
    )
    with np.errstate(all="ignore"):
        evidence = _read(samples, law, starts, standard, progress)
        if steps is None:
            return judge(evidence, law, standard, settings)
        return judge(evidence, exact, standard, settings, notes=(_bias_note(law, exact, starts),))


def _read(
    samples: np.ndarray | SampleFile,
    law: Law,
    starts: Starts | None,
    standard: Standard,
    progress: Progress | None,
) -> Evidence | NonFinite:
    chunks, slopes = _chunks(samples, law, progress), None
    if starts is not None:
        slopes = starts.slopes(_chunks(samples, law, None), law)
        tolerated = 0 if standard.against_scheme else standard.tolerance
        chunks = starts.moved_to_centre(chunks, slopes.tolerated_gain(law, tolerated))
    return gather_evidence(law, samples.shape[0], _spacing_in(samples, law), chunks, slopes=slopes)


def _bias_note(law: Law, exact: Law, starts: Starts | None) -> str:
    if starts is not None:
        # Centred data would hide the bias in the mean, so go one std further out.
        offset = np.copysign(starts.std, starts.centre.ravel())
        law, exact = law.started_further(offset), exact.started_further(offset)
    return f"Not judged, the scheme's own bias: {_describe_bias(law.bias(exact), law)}."


def _chunks(
    samples: np.ndarray | SampleFile, law: Law, progress: Progress | None
) -> Iterator[np.ndarray]:
    total, size = samples.shape[0], max(CHUNK_NUMBERS // law.mean.size, 1)
    starts = range(0, total, size)
    if isinstance(samples, SampleFile):
        chunks = samples.chunks(size)
    else:
        chunks = (samples[start : start + size] for start in starts)
    for start, chunk in zip(starts, chunks, strict=True):
        yield chunk
        if progress is not None:
            progress(start + len(chunk), total)


def _can_judge(law: Law, dtype: Any) -> bool:
    """Whether rounding to `dtype` leaves enough of the noise."""
    # bfloat16 rounds by σ/6 at the usual first time. The tests allow for that, and rounding by
    # σ/2 still adds only 1% to the std.
    leeway = 4 if np.dtype(dtype).itemsize == 2 else 1
    return not unresolved(law.magnitude.max(axis=1), leeway * law.std, dtype).any()


def _spacing_in(samples: np.ndarray | SampleFile, law: Law) -> float:
    """The samples' relative spacing, allowing that they were once in half precision."""
    head = next(_chunks(samples, law, None))[:1024]
    for narrow in (jnp.bfloat16, np.float16):
        if _can_judge(law, narrow) and (head.astype(narrow) == head).all():
            return spacing_of(narrow)
    return spacing_of(samples.dtype)


def _describe_bias(bias: Float[np.ndarray, "2 times size"], law: Law) -> str:
    kind, time, flat = map(int, np.unravel_index(np.abs(bias).argmax(), bias.shape))
    quantity = ("mean", "std")[kind]
    return f"its {quantity} is off by {bias[kind, time, flat]:+.3g}σ {law.place(time, flat)}"


def _failed_on_bias(
    sampled: Report,
    bias: str,
    schedule: Schedule,
    solver: Solver,
    x0: Any,
    times: np.ndarray,
    tolerance: float,
) -> Report:
    steps, needed = sampled.settings["steps"], None
    if is_grid(steps):
        taken, kind = f"on the given grid of {len(times_up_to(steps, times[-1])) - 1:,}", " equal"
    else:
        taken, kind = f"with {steps:,}", ""
    try:
        needed = steps_needed(schedule, solver, times, tolerance=tolerance, x0=x0)
        remedy = f"It needs {needed:,}{kind} steps to be within {tolerance:g}σ."
    except ValueError as unreachable:
        remedy = str(unreachable)
    message = f"The scheme has too much bias. For {name_of(solver)} {taken} steps, {bias}. {remedy}"
    return Report(
        "fail",
        message,
        sampled.rows,
        sampled.settings,
        cause="bias",
        detectable=sampled.detectable,
        steps_needed=needed,
        notes=sampled.notes,
    )


def _times(schedule: Schedule, ts: Numbers) -> Float[np.ndarray, " times"]:
    return np.asarray(as_save_times(schedule, ts, np.float64))


def _settings(
    schedule: Schedule, x0: Any, times: np.ndarray, standard: Standard, **run: Any
) -> dict[str, Any]:
    if is_grid(run["steps"]):
        run["steps"] = np.asarray(run["steps"], np.float64)
    return run_settings(
        schedule=repr(schedule),
        x0=x0 if isinstance(x0, str) else np.asarray(x0),
        ts=times,
        **run,
        tolerance=standard.tolerance,
        false_alarm=standard.false_alarm,
    )


def _require_concrete(*inputs: Any) -> None:
    if is_traced(inputs):
        raise ValueError("A verdict cannot be traced. Under jit, vmap or grad, use verify.compare.")
