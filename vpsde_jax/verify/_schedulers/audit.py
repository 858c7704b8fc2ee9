"""The verdict on a diffusers scheduler: the worst of those on its loop, its start and its formulas.

With α and σ those of a timestep's marginal, the formulas must give

    add_noise, scale_noise   α·x₀ + σ·ε, or x₀ + (σ/α)·ε in a class that keeps unscaled states
    get_velocity             (α·ε - σ·x₀) / √(α² + σ²)
"""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._core.inputs import on_host
from ..._laws.mixture import Mixture
from ..._samplers.host_mixture import default_data
from ..._samplers.outcome import Fault, Outcome
from ..._samplers.runs import StepCounts
from ..._schedules.processes import EDM
from .._formulas.verdict import formula
from .._report import Report, run_settings
from .._sampler import sampler
from .pipeline import Crash, Pipeline, quiet_diffusers

_WORST_FIRST = ("fail", "inconclusive", "pass")
_LEAST_SIGMA = 0.02  # The most noise that the default data can lose in one last step.
_START_ALLOWANCE = 0.02  # Relative, as for any mistake that does not fade with the steps.
# A float32 table loses this share of σ at its first entry, and a factor of 0 is this far off.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 1e-3, 1e-6
# How far a timestep moves: to the nearest log σ of a table, or by truncation to a whole number.
_ROUNDED, _TRUNCATED = 0.6, 1.05


@on_host
def scheduler(scheduler: Any, *, steps: int | Sequence[int] | None = None) -> Report:
    """Judge a diffusers scheduler's loop, its `init_noise_sigma` and its formulas.

    A copy is driven as diffusers' pipelines drive it. The formulas are `add_noise` or
    `scale_noise`, and `get_velocity`. This needs the `audit` extra.

    Args:
        scheduler: A diffusers scheduler object.
        steps: One step count or several. By default they are those of `verify.sampler`.

    Returns:
        A `Report` with the worst verdict. Its `notes` have a line for each part, and name the
        config's fields that the class ignores. Its rows and trace are the loop's.
    """
    counts = [] if steps is None else StepCounts(steps, None).judged
    pipeline, kind = Pipeline(scheduler, counts), type(scheduler).__name__
    with quiet_diffusers() as diffusers:
        loop = _judge_loop(pipeline, counts or None)
        outcomes = {"step": Outcome(loop.verdict, loop.message, loop.cause, loop.diagnosis)}
        if grids := {row["steps"]: pipeline.prepared(row["steps"]) for row in loop.rows}:
            outcomes.update(_judge_methods(pipeline, grids))

    # Stable Video Diffusion and Cosmos borrow the `step` of a class whose other formulas are for
    # another process.
    unused = {"get_velocity", "scale_noise"} if isinstance(pipeline.schedule, EDM) else set()
    counted = [name for name in outcomes if name not in unused]
    # In a tie, the loop is named.
    worst = min(counted, key=lambda name: _WORST_FIRST.index(outcomes[name].verdict))
    notes = []
    for name, outcome in outcomes.items():
        aside = ", but not counted, as no pipeline calls it on EDM" if name in unused else ""
        details = "" if name == worst else f" {outcome.message}"
        notes.append(f"{name}: {outcome.verdict}{aside}.{details}")
    unread = scheduler.config.keys() - pipeline.fields.keys()
    if ignored := sorted(name for name in unread if not name.startswith("_")):
        notes.append(f"Fields that {kind} ignores: {', '.join(ignored)}.")
    settings = {"scheduler": kind, "prediction_type": pipeline.prediction}
    return dataclasses.replace(
        loop,
        verdict=outcomes[worst].verdict,
        message=f"{kind}.{worst}: {outcomes[worst].message}",
        settings=settings | loop.settings | {"diffusers": diffusers.__version__},
        cause=outcomes[worst].cause,
        diagnosis=outcomes[worst].diagnosis,
        notes=(*notes, *loop.notes),
    )


def _judge_loop(pipeline: Pipeline, steps: list[int] | None) -> Report:
    ends: dict[str, Any] = {"t_start": 0.0, "t_end": 1.0} if pipeline.inverts else {}
    try:
        return sampler(pipeline, pipeline.schedule, _data_for(pipeline), steps=steps, **ends)
    except ValueError as error:
        # If the loop raised, `sampler` advises on how to write one, which this caller did not do.
        cause, kind = error.__cause__, type(pipeline.scheduler).__name__
        if cause is None:
            raise
        if not isinstance(cause, Crash):
            raise ValueError(f"{kind} refuses these steps or its config: {cause}") from cause
        crash = Outcome.of(Fault("step", cause.steps, str(cause)))
        settings = run_settings(schedule=repr(pipeline.schedule), steps=steps)
        return Report("fail", crash.message, [], settings, crash.cause, crash.diagnosis)


def _data_for(pipeline: Pipeline) -> Mixture | None:
    """None for the default. A grid that ends at a set σ is meant for data with no finer detail."""
    last_sigma = pipeline.scheduler.config.get("sigma_min") or 0
    if 0 < (last_time := pipeline.fields.get("shift_terminal") or 0) < 1:
        last_sigma = last_time / (1 - last_time)
    scale = max(1, last_sigma / _LEAST_SIGMA)
    if scale == 1 and not pipeline.learns_variance:
        return None
    # DPM-Solver and SA-Solver take a learned variance to follow three channels of colour.
    kept = slice(3 if pipeline.learns_variance else None)
    weights, means, covariances = default_data().components
    return Mixture(weights, scale * means[:, kept], scale**2 * covariances[:, kept, kept])


def _judge_methods(pipeline: Pipeline, grids: dict[int, Any]) -> Iterator[tuple[str, Outcome]]:
    """Each method that a pipeline may call. `grids` has a prepared scheduler for each count."""
    # A class with `sigmas` looks each timestep up in its grid, and is for training only on v.
    has_grid = hasattr(grids[max(grids)], "sigmas")
    is_called = {
        "init_noise_sigma": not pipeline.inverts,
        "add_noise": True,
        "scale_noise": True,
        "get_velocity": not has_grid or pipeline.prediction == "v_prediction",
    }
    # hasattr would run a property, which may be what is broken.
    for name in (name for name in is_called if is_called[name] and name in dir(pipeline.scheduler)):
        try:
            if name == "init_noise_sigma":
                yield name, _judge_start(pipeline, grids)
            elif has_grid:
                yield name, _judge_on_grids(pipeline, name, grids)
            else:
                yield name, _judge_on_table(pipeline, name)
        except Exception as error:
            diagnosis = f"it raises {error.__cause__ or error!r}"
            yield name, Outcome("fail", f"When called, {diagnosis}.", "coefficients", diagnosis)


def _judge_start(pipeline: Pipeline, grids: dict[int, Any]) -> Outcome:
    """Pipelines start from unit noise times `init_noise_sigma`."""
    for count, own in grids.items():
        found, scale = float(own.init_noise_sigma), pipeline.input_scale(own)
        alpha, sigma = pipeline.alpha_and_sigma(float(own.timesteps[0]))
        # The std of the noise alone, and with data of unit variance.
        least, most = sigma, max(1, np.hypot(alpha, sigma))
        if not (1 - _START_ALLOWANCE) * least <= found * scale <= (1 + _START_ALLOWANCE) * most:
            diagnosis = (
                f"pipelines start from noise of std {found:.4g}, but the first timestep needs "
                f"{most / scale:.4g}"
            )
            return Outcome.of(Fault("start", count, diagnosis))
    return Outcome("pass", "It is the std of the first timestep's noise.")


def _judge_on_table(pipeline: Pipeline, name: str) -> Outcome:
    own = copy.deepcopy(pipeline.scheduler)

    def method(*arrays: np.ndarray) -> Any:
        return getattr(own, name)(*map(pipeline.torch.tensor, arrays))

    returns: Any = "velocity" if name == "get_velocity" else "xt"
    report = formula(method, pipeline.schedule, given=("x0", "noise"), returns=returns)
    return Outcome(report.verdict, report.message, report.cause, report.diagnosis)


def _judge_on_grids(pipeline: Pipeline, name: str, grids: dict[int, Any]) -> Outcome:
    """The factors on x₀ and ε must be those of a time that rounds to the timestep."""
    # Two channels, (1, 0) and (0, 1), so that the result is the two factors.
    x0, noise = pipeline.torch.eye(2).reshape(2, 1, 2, 1, 1)
    for count, own in grids.items():
        unscaled = pipeline.keeps_unscaled_states(own)
        truncation = 0.0 if own.timesteps.is_floating_point() else _TRUNCATED
        nearby = np.array([-1, 0, 1]) * (_ROUNDED if pipeline.kind == "table" else truncation)
        # A pipeline starts from a noised image only at a whole step, not at a stage of one.
        for t in own.timesteps[:: own.order]:
            arguments = (x0, t[None], noise) if name == "scale_noise" else (x0, noise, t[None])
            # A method may set attributes, or write to its arguments, as it would in a pipeline.
            found = getattr(copy.copy(own), name)(*(a.clone() for a in arguments)).numpy().ravel()
            alpha, sigma = pipeline.alpha_and_sigma(float(t) + nearby)
            if name == "get_velocity":
                factors = np.stack([-sigma, alpha]) / np.hypot(alpha, sigma)
            else:
                factors = np.stack([alpha, sigma]) / (alpha if unscaled else 1)
            right = factors[:, 1]
            slack = _RELATIVE_ROUNDING * np.abs(right) + _ABSOLUTE_ROUNDING
            if not ((found >= factors.min(1) - slack) & (found <= factors.max(1) + slack)).all():
                diagnosis = (
                    f"at timestep {float(t):g} it gives {found[0]:.5g}·x₀ + {found[1]:.5g}·ε, "
                    f"where {right[0]:.5g}·x₀ + {right[1]:.5g}·ε is right"
                )
                return Outcome.of(Fault("coefficients", count, diagnosis))
    return Outcome("pass", "It is right at each timestep of the sampling loop.")
