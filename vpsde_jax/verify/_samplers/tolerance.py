"""The last question, asked only with a tolerance: is the sampler accurate at its largest count?"""

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..._sampler_runs.accuracy import Gauge, distances
from ..._sampler_runs.evidence import Evidence
from ...reverse._reference import exact_flow
from .._statistics.verdict import Standard
from .modes import judge_modes
from .outcome import Outcome, failure

_PATHS = 131_072  # Enough to vouch for a tolerance of 0.05.
_OUTLIER = 10  # How many tolerances a single point may be off.


def accuracy(
    evidence: Evidence, standard: Standard, paths: int | None, key: PRNGKeyArray
) -> Outcome:
    runner, mixture, tolerance = evidence.runner, evidence.mixture, standard.tolerance
    count = max(set(evidence.judged) & set(evidence.measurements))
    found = evidence.measurements[count]
    if evidence.stochastic:
        if paths is None:
            found = Gauge(runner, mixture, True, _PATHS).measure(count, found.start, found.end)
        with jax.enable_x64(True):
            target = jax.tree.map(np.asarray, mixture.noised(runner.schedule, found.end))
        outcome = judge_modes(found.run.ends, target, found.end, key, standard)
        if outcome.cause is None:
            return outcome
        return failure(outcome.cause, count, f"it is consistent, but inaccurate. {outcome.message}")

    if found.error > tolerance:
        over = f"{found.error:.3g}σ from the exact flow, over the tolerance of {tolerance:g}σ"
        return failure("flow", count, f"it is consistent, but ends {over}", "Use more steps.")
    # Between two modes the flow magnifies any error, so a point is stray only if its start would
    # also have to move far to account for it.
    back = exact_flow(runner.schedule, mixture, found.run.ends, found.end, found.start)
    moved = distances((back - found.starts) / found.starts.std())
    if (stray := np.minimum(distances(found.errors), moved).max()) > _OUTLIER * tolerance:
        return failure("flow", count, f"some points end {stray:.3g}σ from the exact flow")
    return Outcome("pass", f"With {count} steps it ends within {tolerance:g}σ of that flow.")
