"""One verdict on a diffusers scheduler."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..._core.inputs import on_host
from ..._laws.mixture import Mixture
from ..._samplers.host_mixture import default_data
from ..._samplers.outcome import Fault, Outcome
from ..._samplers.step_counts import StepCounts
from ..._schedules.processes import EDM
from .._report import Report, run_settings
from .._sampler import sampler
from .conventions import Convention, convention_of
from .libraries import library, one_thread, quietly
from .loop import Crash, Loop
from .methods import method_outcomes

_LEAST_SIGMA = 0.02  # The most noise that the default data can lose in one last step.
_RANKS = ("fail", "inconclusive", "pass")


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
    convention, kind = convention_of(scheduler), type(scheduler).__name__
    given = [] if steps is None else StepCounts(steps, None).judged
    with one_thread(), quietly():
        loop = _judge_loop(scheduler, convention, given)
        outcomes = {"step": Outcome(loop.verdict, loop.message, loop.cause, loop.diagnosis)}
        if counts := [row["steps"] for row in loop.rows]:
            outcomes.update(method_outcomes(scheduler, convention, counts))

    # SVD and Cosmos borrow the `step` of a class whose other formulas are for another process.
    unused = {"get_velocity", "scale_noise"} if isinstance(convention.schedule, EDM) else set()
    # A failure outranks a doubt, and the loop is named first.
    worst = min(
        (name for name in outcomes if name not in unused),
        key=lambda name: _RANKS.index(outcomes[name].verdict),
    )
    notes = []
    for name, outcome in outcomes.items():
        aside = ", but not counted, as no pipeline calls it on EDM" if name in unused else ""
        details = "" if name == worst else f" {outcome.message}"
        notes.append(f"{name}: {outcome.verdict}{aside}.{details}")
    if convention.ignored:
        notes.append(f"Fields that {kind} ignores: {', '.join(convention.ignored)}.")
    settings = {"scheduler": kind, "prediction_type": convention.prediction}
    return dataclasses.replace(
        loop,
        verdict=outcomes[worst].verdict,
        message=f"{kind}.{worst}: {outcomes[worst].message}",
        settings=settings | loop.settings | {"diffusers": library("diffusers").__version__},
        cause=outcomes[worst].cause,
        diagnosis=outcomes[worst].diagnosis,
        notes=(*notes, *loop.notes),
    )


def _judge_loop(scheduler: Any, convention: Convention, given: list[int]) -> Report:
    sample, data = Loop(scheduler, convention, given), _data_for(scheduler, convention)
    ends: dict[str, Any] = {"t_start": 0.0, "t_end": 1.0} if convention.inverts else {}
    try:
        return sampler(sample, convention.schedule, data, steps=given or None, **ends)
    except ValueError as error:
        # Its message is about the loop, which the caller did not write.
        cause = error.__cause__
        if cause is None:
            raise
        if not isinstance(cause, Crash):
            raise ValueError(
                f"{type(scheduler).__name__} refuses these steps or its config: {cause}"
            ) from cause
        crash = Outcome.of(Fault("step", cause.steps, str(cause)))
        settings = run_settings(schedule=repr(convention.schedule), steps=given or None)
        return Report("fail", crash.message, [], settings, crash.cause, crash.diagnosis)


def _data_for(scheduler: Any, convention: Convention) -> Mixture | None:
    # A grid that ends at a set level is meant for data with no detail finer than that.
    terminal = convention.fields.get("shift_terminal") or 0
    level = terminal / (1 - terminal) if 0 < terminal < 1 else scheduler.config.get("sigma_min")
    scale = max(1, (level or 0) / _LEAST_SIGMA)
    if scale == 1 and not convention.learns_variance:
        return None
    # DPM-Solver and SA-Solver take a learned variance to follow three channels of colour.
    kept = slice(3 if convention.learns_variance else None)
    weights, means, covariances = default_data().components
    return Mixture(weights, scale * means[:, kept], scale**2 * covariances[:, kept, kept])
