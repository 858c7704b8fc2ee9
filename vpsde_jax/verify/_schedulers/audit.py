"""One verdict on a diffusers scheduler."""

from collections.abc import Sequence
from typing import Any

from ..._laws.mixture import Mixture
from ..._sampler_runs.data import default_data
from ..._sampler_runs.step_counts import StepCounts
from .._report import Report
from .._samplers.outcome import Outcome, failure
from .._samplers.sampler import sampler
from .conventions import convention_of
from .libraries import library, quietly
from .loop import Loop
from .training import formula_outcomes

_INVERSES = frozenset({"DDIMInverseScheduler", "DPMSolverMultistepInverseScheduler"})
_LEAST_SIGMA = 0.02  # The most noise that the default data can lose in one last step.
_RANKS = ("fail", "inconclusive", "pass")


def scheduler(scheduler: Any, *, steps: int | Sequence[int] | None = None) -> Report:
    """Judge a diffusers scheduler's loop, `add_noise` or `scale_noise`, and `get_velocity`.

    Each is run in the scheduler's own conventions, on a copy. This needs the `audit` extra.

    Args:
        scheduler: A diffusers scheduler object.
        steps: One step count or several. By default they are those of `verify.sampler`.

    Returns:
        A `Report` with the worst verdict of the three. The others are in its `notes`, and its rows
        and trace are the loop's.
    """
    convention = convention_of(scheduler)
    given = [] if steps is None else StepCounts(steps, None).judged
    library("torch")
    with quietly():
        ends: dict[str, Any] = (
            {"t_start": 0.0, "t_end": 1.0} if convention.names & _INVERSES else {}
        )
        sample = Loop(scheduler, convention, given)
        loop = sampler(
            sample,
            convention.schedule,
            _data_for(scheduler),
            steps=given or None,
            **ends,
        )
        counts = [row["steps"] for row in loop.rows]
        outcomes = {"step": Outcome(loop.verdict, loop.message, loop.cause, loop.diagnosis)}
        crashed = sorted(sample.crashes.keys() & set(counts))
        if crashed and loop.message.startswith(f"With {crashed[0]} steps"):
            diagnosis = f"it raises {sample.crashes[crashed[0]]!r}"
            outcomes["step"] = failure("step", crashed[0], diagnosis)
        outcomes.update(formula_outcomes(scheduler, convention, counts))

    # A failure outranks a doubt, and the loop is named before the formulas.
    name = min(outcomes, key=lambda name: _RANKS.index(outcomes[name].verdict))
    outcome, others = outcomes[name], [other for other in outcomes if other != name]
    notes = [f"{other}: {outcomes[other].verdict}. {outcomes[other].message}" for other in others]
    settings = {"scheduler": type(scheduler).__name__, "prediction_type": convention.prediction}
    return Report(
        outcome.verdict,
        f"{type(scheduler).__name__}.{name}: {outcome.message}",
        loop.rows,
        settings | loop.settings | {"diffusers": library("diffusers").__version__},
        cause=outcome.cause,
        diagnosis=outcome.diagnosis,
        order=loop.order,
        start_error=loop.start_error,
        eta=loop.eta,
        model_calls=loop.model_calls,
        trace=loop.trace,
        notes=(*notes, *loop.notes),
    )


def _data_for(scheduler: Any) -> Mixture | None:
    """A scheduler with a large σ_min is meant for data with no detail finer than that."""
    scale = (scheduler.config.get("sigma_min") or 0) / _LEAST_SIGMA
    if scale <= 1:
        return None
    weights, means, covariances = default_data().components
    return Mixture(weights, scale * means, scale**2 * covariances)
