"""Whether a sampler reaches the right law, and where it goes astray if not."""

import numpy as np

from . import limit
from .euler import Steps, imbalance
from .evidence import Evidence
from .method import Method
from .outcome import Fault, Outcome

_FEWEST_STEPS = 100  # With fewer, a right sampler may not be near its limit.
_MANY_STEPS = 500  # With this many, it is.
_FALLS = 0.8  # Of an error, what twice the steps leave at an order of 1/3.
_ADAPTIVE_TOLERANCE = 0.1  # In σ. With k-diffusion's default tolerances, its solver is 0.07σ off.
_FAR = 0.25  # In σ. No right solver that chooses its steps, or takes 500, ends so far off.
# In variance: three quarters of the least mistake that must fail, which is 2% in the noise.
_IMBALANCE = 0.03
_HIDDEN = (
    "it is exact on a point, so look at what a point hides: clipping, guidance, or predictions "
    "that are stale or belong to other paths"
)


def convergence(evidence: Evidence, method: Method | None) -> Outcome:
    """From the tables, and from the mixture unless they are the whole sampler."""
    has_reason, linear = bool(method and method.reason), evidence.is_linear()
    if evidence.ignores_steps:
        if has_reason and evidence.first_count == evidence.runner.counts.most < _MANY_STEPS:
            return Outcome(
                "pass", "It takes every entry of the table, which leaves no limit to show."
            )
        return _at_its_own_count(evidence, linear)
    effort = limit.EFFORT if evidence.stochastic and not has_reason else 1
    # A fit would add nothing to being exact on a point.
    found = None if method and method.exact and not linear else limit.table_limit(evidence, effort)
    if found and linear and effort > 1 and _has_steady_imbalance(evidence, found):
        found = found._replace(status="wrong")
    on_mixture = found is None or not (linear or found.status == "wrong")
    if on_mixture:
        found = limit.mixture_limit(evidence) or found
    if found is None or (found.counts[-1] < _FEWEST_STEPS and found.status != "right"):
        message = "It takes too few steps to show its limit."
        return Outcome("pass" if has_reason else "inconclusive", message)

    (coarse, fine), (before, after) = found.counts, found.errors
    progress = f"Its error is {before:.2g}σ with {coarse} steps and {after:.2g}σ with {fine}."
    # Right steps that remember nothing can only be too long, as for very narrow data.
    only_slow = (
        has_reason and linear and not (method and method.remembers) and after < _FALLS * before
    )
    if found.status == "wrong" and not only_slow:
        return _wrong_limit(evidence, fine, _first_sign(evidence, method, found), progress)
    if found.status == "right":
        goal = "the law of the data" if evidence.stochastic else "the exact flow"
        message = f"It converges to {goal}, to within {found.reach:.2g}σ."
        if on_mixture and method is not None:
            message += " The sampler is not linear, so that was measured on the mixture."
        return Outcome("pass", message)
    if has_reason and after < before:
        return Outcome("pass", f"Its error is still falling, at {after:.2g}σ.")
    advice = "Use a mixture with wider modes, or a grid with more steps near the data."
    return Outcome("inconclusive", f"Nothing failed, but its limit is unclear. {progress} {advice}")


def _wrong_limit(evidence: Evidence, count: int, sign: str, advice: str = "") -> Outcome:
    cause = "law" if evidence.stochastic else "flow"
    diagnosis = f"it converges to the wrong {cause}, if at all: {sign}"
    return Outcome.of(Fault(cause, count, diagnosis, advice=advice))


def _at_its_own_count(evidence: Evidence, linear: bool) -> Outcome:
    count = max(set(evidence.judged) & set(evidence.measurements))
    found, table = evidence.measurements[count], evidence.table(count)
    if linear and table is not None:
        errors = limit.table_errors(table, evidence)
        allowances = limit.table_floor([table], evidence) - limit.TABLE_FLOOR
    else:
        errors = limit.mixture_errors(evidence, count)
        allowances = limit.mixture_floor(evidence, [count]) - limit.MIXTURE_FLOOR  # type: ignore[assignment]
    sizes = np.abs(errors.values) - errors.noise if linear or evidence.stochastic else found.error
    error = max(np.max(sizes - allowances), limit.MIXTURE_FLOOR)
    if error <= (_ADAPTIVE_TOLERANCE if evidence.adaptive else limit.MIXTURE_FLOOR):
        return Outcome("pass", f"It ends within {error:.2g}σ of the exact answer.")
    if error > _FAR and (evidence.adaptive or found.evaluations >= _MANY_STEPS):
        return _wrong_limit(evidence, count, f"it ends {error:.2g}σ off")
    return Outcome(
        "inconclusive",
        f"Nothing failed, but the sampler ignores `steps`, so its error of {error:.2g}σ may be a "
        "mistake or only its long steps. Make it take the count that it is given, or tighten its "
        "tolerances.",
    )


def _term_ratios(evidence: Evidence, found: limit.Limit) -> list[np.ndarray]:
    """`Steps.ratios` at the two counts of a limit."""
    effort = limit.EFFORT if evidence.stochastic else 1
    tables = filter(None, (evidence.table(count, effort) for count in found.counts))
    return [Steps(table).ratios(table.in_window) for table in tables]


def _has_steady_imbalance(evidence: Evidence, found: limit.Limit) -> bool:
    """Noise that does not go with the score shows far sooner in a sum of steps than in the law."""
    coarse, fine = (2 * score - noise - 1 for _, score, noise in _term_ratios(evidence, found))
    # Extrapolating leaves about the square of the change.
    return bool(abs(2 * fine - coarse) > _IMBALANCE > 3 * (fine - coarse) ** 2)


def _first_sign(evidence: Evidence, method: Method | None, found: limit.Limit) -> str:
    runner, clock, count = evidence.runner, evidence.runner.clock, found.counts[-1]
    if found.strays:
        sign = f"some points, {found.strays:.0%} of them, stay over 1σ from the exact flow"
        return f"{sign}; {_HIDDEN}" if method and method.exact else sign
    table = evidence.table(count)
    times = evidence.measurements[count].run.times if table is None else table.times[:-1]
    if not times.size:
        return "it makes no call of the model that could be read"
    calls = f"its calls go from {clock.describe(times[0])} to {clock.describe(times[-1])}"
    if abs((times[-1] - runner.t_end) / (runner.t_end - runner.t_start)) > 0.01 + 3 / count:
        return f"{calls}, and stop short of {clock.describe(runner.t_end)}"
    if not runner.t_end and (least := clock.level(times.min())) > runner.data.typical_std() / 4:
        return f"{calls}, where σ/α = {least:.2g} is too much noise for one last step to remove"
    if table is None or method is None or len(ratios := _term_ratios(evidence, found)) < 2:
        return calls
    if method.exact and table.noisy and np.median(np.abs(table.kept)) < 0.05:
        return "each step replaces all of the noise, which suits only a consistency model"
    if method.exact:
        return _HIDDEN
    point = method.long_steps
    if clock.straight and not (table.noisy or table.remembers or runner.inverts):
        return point.first_fault().diagnosis
    words = imbalance(2 * ratios[1] - ratios[0], table.noisy)
    first = f"With {point.table.count} steps, {point.describe(point.first_wrong)}"
    return f"{words or 'its short steps are right midway, so look at its ends'}" + (
        "" if runner.inverts else f". {first}"
    )
