"""What a loss draws: its times, and the noised examples that it makes from them.

With x₀ = 0, x_t is the noise alone, and goes through the usual tests of samples. With a huge x₀,
regressing each x_t on its x₀ gives α to five places, which tells one index from the next.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._formulas.probe import Defect
from .._formulas.quantities import NOISING
from .._statistics.evidence import gather_evidence
from .._statistics.law import Law, Standard
from .._statistics.scores import count_score, critical_score
from .._statistics.verdict import judge
from .stand_in import Batch, Column, Factors, StandIn, Unreadable

ALLOWANCE = 0.02  # The documented one, for the size of the noise, the target and the weights.
HUGE = 2.0**14  # float16 still holds it.
_FALSE_ALARM = 1e-6 / 3  # For each of the tests of α, the noise and the times.
# Limits on work. A wrong broadcast makes the square of a batch.
_MOST_DRAWS, _MOST_NUMBERS, _LARGEST_BATCH = 2**16, 2**22, 4096
_TESTED_NUMBERS, _GROUPS = 2**19, 8
SIGMA_MIN = 1.5e-4  # Flow matching may leave 1e-4 of the noise at the data, or of x₀ in the noise.
_T_MIN = 0.002  # Continuous times commonly stop a thousandth short of each end.
_FEWEST_DRAWS = 100


class Draws(NamedTuple):
    """Several calls of the loss as one batch, and the times that they drew independently."""

    batch: Batch
    times: Column
    one_for_a_batch: bool


def collect(stand_in: StandIn, predicts: str) -> Draws:
    """Many examples with x₀ = 0. The loss must be finite at their true target."""

    def draw(count: int) -> Batch:
        batch, value = stand_in.run(stand_in.zeros(count), partial(stand_in.target, predicts))
        if not np.isfinite(value):
            raise _non_finite(stand_in, batch)
        return batch

    # Calls share one batch size, since JAX compiles each operation anew for every size.
    batches = [draw(stand_in.many), draw(stand_in.many)]
    shared = bool(np.ptp(batches[0].t) == 0)
    wanted = min(_MOST_DRAWS, max(_MOST_NUMBERS // stand_in.size, 2 * _FEWEST_DRAWS))
    if np.array_equal(batches[0].xt, batches[1].xt):  # A fixed seed would only repeat itself.
        batches = [draw(min(wanted, _LARGEST_BATCH))]
    else:
        calls = 2 * _FEWEST_DRAWS if shared else wanted // stand_in.many
        batches += [draw(stand_in.many) for _ in range(calls - 2)]
    times = np.concatenate([batch.t[:1] if shared else batch.t for batch in batches])
    return Draws(_joined(batches[: -(-_TESTED_NUMBERS // batches[0].xt.size)]), times, shared)


def _non_finite(stand_in: StandIn, batch: Batch) -> Defect:
    singular = batch.t[(batch.alpha == 0) | (batch.sigma == 0)]
    where = f", in a batch that has {stand_in.host.describe(singular[0])}" if singular.size else ""
    return Defect(
        "non-finite",
        f"the loss is NaN or infinite at the true target{where}. A weight or a target may divide "
        "by σ or by the SNR where that is 0",
    )


def _joined(batches: list[Batch]) -> Batch:
    *arrays, spacings = zip(*batches, strict=True)
    return Batch._make([*map(np.concatenate, arrays), min(spacings)])


def require_marginal(stand_in: StandIn, draws: Draws) -> None:
    """x_t must be αx₀ + σε, for the time that the network is told."""
    calls = 32 if draws.one_for_a_batch else 4
    sizes = HUGE * stand_in.random.integers(64, 128, stand_in.size) / 128  # Exact in bfloat16.
    x0 = stand_in.signs(stand_in.many) * sizes
    signal = _joined([stand_in.run(x0, lambda batch: 0 * batch.x0)[0] for _ in range(calls)])
    lengths = np.linalg.norm(signal.x0, axis=1)
    slopes = np.sum(signal.xt * signal.x0, axis=1) / lengths**2
    critical = critical_score(_FALSE_ALARM, len(slopes))

    # Noise that is too large blurs the slope, and is a fault of its own.
    scatter = np.sqrt(np.mean((signal.xt - slopes[:, None] * signal.x0) ** 2, axis=1))

    def misfit(alpha: Column, sigma: Column) -> Column:
        rounding = alpha * signal.spacing / (4 * stand_in.size**0.5)
        chance = np.hypot(np.clip(scatter, sigma, 100 * sigma) / lengths, rounding)
        return abs(slopes - alpha) / (critical * chance + 4 * signal.alpha_error + SIGMA_MIN)

    def explains(factors: Factors) -> bool:
        # A mistake may have no value at the edge of a table.
        sigma = factors(draws.batch.t)[1]
        if (sigma < 0).any():  # The noise's sign makes no difference.
            return False
        noise = draws.batch.xt / sigma[:, None]
        noise = noise[np.isfinite(noise).all(axis=1) & _is_resolved(draws.batch)]
        allowed = 2 * (ALLOWANCE * noise.size + critical * noise.size**0.5)
        has_size = abs(np.sum(noise**2 - 1)) <= allowed
        return bool(has_size and np.nanmax(misfit(*factors(signal.t))) <= 1)

    misfits = misfit(signal.alpha, signal.sigma)
    if misfits.max() > 1:
        worst = misfits.argmax()
        defect = Defect(
            "time",
            f"the network is told {stand_in.host.describe(signal.t[worst])}, where α = "
            f"{signal.alpha[worst]:.5g}, but its x_t has {slopes[worst]:.5g}·x₀",
        )
    elif (wrong := _wrong_noise(stand_in, draws.batch)) is not None:
        defect = Defect("noise", f"the noise is not that of the time that is named: {wrong}")
    else:
        return
    known = stand_in.known_mistakes(NOISING)
    name = next((name for name, factors in known if explains(factors)), None)
    within_rounding = np.abs(slopes - signal.alpha).max() < signal.spacing + SIGMA_MIN
    if name is None and within_rounding and stand_in.rounding < signal.spacing:
        stand_in.rounding = signal.spacing  # α and σ were cast to half precision too.
        return require_marginal(stand_in, draws)
    if name is None and defect.cause == "time":
        name = _in_general(stand_in, signal, slopes)
    raise Defect(defect.cause, f"{name}; {defect.diagnosis}" if name else defect.diagnosis)


def _is_resolved(batch: Batch) -> np.ndarray:
    return batch.sigma_error < ALLOWANCE / 4 * batch.sigma


def _wrong_noise(stand_in: StandIn, batch: Batch) -> str | None:
    """The tests of samples, on the noise over σ in a few groups of neighbouring times."""
    rows = np.flatnonzero(_is_resolved(batch))
    if len(rows) < 2 * _GROUPS:
        return None
    rows = rows[np.argsort(batch.t[rows], kind="stable")][len(rows) % _GROUPS :]
    groups = rows.reshape(_GROUPS, -1).T
    noise = batch.xt[groups] / batch.sigma[groups, None]
    times, ones = stand_in.host.name_of(np.median(batch.t[groups], axis=0)), np.ones(_GROUPS)
    law = Law(times, stand_in.shape, np.zeros(noise.shape[1:]), ones, ones)
    evidence = gather_evidence(law, len(noise), batch.spacing, [noise])
    report = judge(evidence, law, Standard(ALLOWANCE, _FALSE_ALARM), {})
    if report.verdict != "fail":
        return None
    if noise.min() > -1:
        return "it is never far below 0, as if it were drawn by rand and not randn"
    first, second = (batch.xt[row] / batch.sigma[row] for row in np.sort(rows)[:2])
    if np.allclose(first, second, ALLOWANCE):
        return "the examples of a batch share it"
    message = report.message.removeprefix("Mismatch: ").removesuffix(".").replace("path", "example")
    return message.replace("t = ", "index ") if stand_in.host.entries else message


def _in_general(stand_in: StandIn, signal: Batch, slopes: Column) -> str:
    """What the factors on x₀ show when no known mistake gives them."""
    host, seen = stand_in.host, (slopes > 0.05) & (slopes < 0.95)
    own = host.time_at_alpha(slopes)
    ratios = {
        "x₀ is scaled by {}, or clipped, before it is noised. Leave its preparation outside": (
            (slopes / signal.alpha)[signal.alpha > 0.05]
        ),
        "the network is told {} times the time that noised the example": (signal.t / own)[seen],
        "x_t has {} times the σ/α of the time that is named, as from a shift of only one of them": (
            (host.level(own) / host.level(signal.t))[seen]
        ),
    }
    for words, ratio in ratios.items():
        # A constant ratio, which is clearly not 1.
        if ratio.size and np.ptp(ratio) < 5 * ALLOWANCE * min(ratio.min(), abs(ratio.mean() - 1)):
            return words.format(f"{ratio.mean():.3g}")
    # α falls with time, so the factors of another schedule would fall with it too.
    if np.mean(np.diff(slopes[np.argsort(signal.t)]) > ALLOWANCE) > 0.1:
        return "the network is told another time than the one that noised the example"
    return "the noising follows another schedule, or x_t is scaled on its way to the network"


def judge_times(stand_in: StandIn, draws: Draws, claim: Any) -> str:
    """A sentence on the times, if they follow the claim or else cover the schedule."""
    host = stand_in.host
    named = np.sort(host.name_of(draws.times))
    named = named if host.entries is None else named.round(6)
    low, median, high = np.quantile(named, [0, 0.5, 1])
    drawn = f"run from {low:.4g} to {high:.4g}, with a median of {median:.4g}"
    if len(named) < _FEWEST_DRAWS or low == high:
        raise Unreadable(f"every call draws the same time, {low:.4g}. Draw afresh in each")
    step = 1 / host.entries if host.entries else 0
    if claim is None:
        first, last = np.quantile(draws.times, [0, 1]) / host.t_max
        if first > 1 / 4 + step or (last < 3 / 4 and not host.is_edm):
            raise Unreadable(
                f"its times {drawn}, so over a quarter of the schedule is never trained. If that "
                "is meant, pass their distribution as times="
            )
        return f"Its times {drawn}."

    values, repeats = np.unique(named, return_counts=True)
    up_to = np.cumsum(repeats)
    found = np.append(up_to, up_to - repeats) / len(named)
    # The share up to each value, and below it. A truncated time stands for all up to the next.
    discrete = hasattr(claim, "pmf")
    claimed = np.append(claim.cdf(values), claim.cdf(values - 0.5 * discrete))
    slack = 0 if discrete else _T_MIN + step
    # Times may come in pairs, as antithetic ones do.
    trials = len(named) / 2
    scores = count_score(found * trials, trials, *np.clip([claimed - slack, claimed + slack], 0, 1))
    critical = critical_score(_FALSE_ALARM, 2 * len(named))
    if scores.max() > critical:
        worst = np.argmax(np.where(scores > critical, abs(found - claimed), -1))
        relation = "up to" if worst < len(values) else "below"
        raise Defect(
            "times",
            f"the times do not have the claimed distribution: they {drawn}, where the claim's is "
            f"{claim.median():.4g}, and {found[worst]:.2%} are {relation} "
            f"{values[worst % len(values)]:.4g}, where it has {claimed[worst]:.2%}",
        )
    reach = slack + critical / (2 * trials**0.5)
    return f"Its times have the claimed distribution, to within {reach:.2g} in probability."
