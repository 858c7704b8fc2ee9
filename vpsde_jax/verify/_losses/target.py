"""The output at which a loss vanishes.

The loss draws new times in every call, so two calls cannot be subtracted. But a loss with one term
is all but 0 at its target, and many times larger a little way off. Each call's loss is divided by
what such a move should cost at its times, so that the luck of the draw does not count.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from .._formulas.probe import Defect
from .._formulas.quantities import Formula
from .draws import ALLOWANCE, SIGMA_MIN
from .stand_in import NAMES, Batch, Column, Examples, Factors, StandIn, Unreadable
from .weights import Weights

_CALLS = 7  # Their median is taken, since rounding may be huge at a rare time.
_MANY_CALLS, _SOME_CALLS = 32, 3  # So many show each index of 1000, in at least this many.
_RISE = 5  # A loss vanishes if moving the output raises it by this factor.
_MARGIN = 30  # A move is this many roundings, so that even an absolute error rises well past that.
_FLOAT32_MOVE, _HALF_MOVE = 1e-3, 1.5 * ALLOWANCE  # Relative to the target.


def require_true_target(weights: Weights) -> None:
    """The loss must vanish at the true target, to the rounding of a network in half precision."""
    stand_in, predicts = weights.stand_in, weights.predicts
    true = partial(stand_in.factors, predicts)

    def typical(factors: Factors, count: int, move: float = 1, moved: bool = False) -> float:
        shares = [_run(weights, factors, count, move, moved)[1] for _ in range(_CALLS)]
        return float(np.median(shares))

    def vanishes(factors: Factors, move: float) -> bool:
        return all(
            _RISE * abs(typical(factors, count, move)) < typical(factors, count, move, moved=True)
            for count in (stand_in.few, stand_in.many)
        )

    def with_noise(share: float) -> float:
        return typical(lambda t: (true(t)[0], share * true(t)[1]), stand_in.many)

    if vanishes(true, _FLOAT32_MOVE):
        return _require_at_rare_times(weights, true)
    # An index that is off by one moves a target by less than half precision does.
    nearly, at_true = vanishes(true, _HALF_MOVE), with_noise(1)
    for name, factors in _wrong_targets(stand_in, predicts):
        promising = _run(weights, factors, stand_in.many, 1)[1] < at_true / 2
        if promising and vanishes(factors, _FLOAT32_MOVE if nearly else _HALF_MOVE):
            raise Defect("target", f"wrong target: {name}")
    if nearly:
        return _require_at_rare_times(weights, true)
    # Against other noise, x_t's is as bad with either sign. Predicting none halves a square, and
    # divides an absolute error by √2.
    if 0.8 < with_noise(-1) / at_true < 1.25 and 0.4 < with_noise(0) / at_true < 0.8:
        raise Defect("target", "wrong target: its noise is drawn again, and is not that in x_t")
    raise _does_not_vanish(weights, ", nor at any known wrong target")


def _require_at_rare_times(weights: Weights, true: Factors) -> None:
    """A median hides a target that is wrong at a few times, such as a table's last."""
    host, read, wrong = weights.stand_in.host, weights.readings.t, []
    for _ in range(_MANY_CALLS):
        batch, share = _run(weights, true, weights.stand_in.many, _HALF_MOVE)
        # Beyond the readings, a weight on continuous times may be any size.
        known = host.entries or (read.min() <= batch.t.min() and batch.t.max() <= read.max())
        if known and share > 3.0**-weights.power:  # As if off by a third of the move.
            wrong.append(batch.t)
    if len(wrong) >= _SOME_CALLS:
        shared = reduce(np.intersect1d, wrong)
        where = host.describe(shared[0]) if len(shared) == 1 else "a few of its times"
        raise _does_not_vanish(weights, f" at {where}")


def _does_not_vanish(weights: Weights, where: str) -> Unreadable:
    cause = "Either its target is wrong, or it has a second term. Pass one term alone"
    if weights.stand_in.rounding > SIGMA_MIN:
        cause = "It noises in half precision, which may lose a small σ. Noise in float32"
    return Unreadable(
        f"it does not vanish when the network gives {NAMES[weights.predicts]}{where}. {cause}"
    )


def _run(
    weights: Weights, factors: Factors, count: int, move: float, moved: bool = False
) -> tuple[Batch, float]:
    """The loss at this target or, if `moved`, off it. The unit is what the move should cost.

    The move is `move` of the true target's size, and enough more to be clear of its rounding.
    """
    stand_in = weights.stand_in

    def distances(batch: Batch) -> Column:
        on_x0, on_noise = stand_in.factors(weights.predicts, batch.t)
        # The noise is known only from x_t, so errors in that are divided by σ.
        in_state = batch.spacing / 4 * np.hypot(batch.alpha, batch.sigma)
        in_state += 0 if stand_in.host.entries else SIGMA_MIN / 10
        in_noise = (batch.alpha_error + batch.sigma_error + in_state) / batch.sigma
        return move * np.hypot(on_x0, on_noise) + _MARGIN * np.fmin(in_noise, 1) * abs(on_noise)

    def output(batch: Batch) -> Examples:
        moves = distances(batch)[:, None] * stand_in.signs(count) if moved else 0
        return batch.mix(*factors(batch.t)) + moves

    batch, value = stand_in.run(stand_in.normals(count), output)
    return batch, value / np.sum(weights.on_output(batch.t) * distances(batch) ** weights.power)


def _wrong_targets(stand_in: StandIn, predicts: str) -> Iterator[tuple[str, Factors]]:
    host = stand_in.host
    plain: dict[str, Factors] = {
        name: partial(stand_in.factors, key) for key, name in NAMES.items()
    }
    plain |= {
        "x_t": lambda t: (host.alpha(t), host.sigma(t)),
        "σε": lambda t: (0, host.sigma(t)),
        "αx₀": lambda t: (host.alpha(t), 0),
        "ε/σ²": lambda t: (0, host.sigma(t) ** -2.0),
    }

    def negated(factors: Factors) -> Factors:
        return lambda t: (-factors(t)[0], -factors(t)[1])

    own = NAMES[predicts]
    yield f"its sign is flipped: the loss is least at minus {own}", negated(plain.pop(own))
    for name, factors in plain.items():
        cause = "that of another prediction type: " if name in NAMES.values() else ""
        yield f"{cause}the loss is least at {name}, and not at {own}", factors

    def from_the_state(t: Column) -> tuple[Any, Any]:
        on_x0, on_noise = stand_in.factors(predicts, t)
        return on_x0 * host.alpha(t), on_x0 * host.sigma(t) + on_noise

    yield f"{own} is worked out from x_t, in the place of x₀", from_the_state
    if predicts in ("velocity", "score"):
        yield from stand_in.known_mistakes(Formula(("x0", "noise"), predicts))
    for name, factors in plain.items():
        yield f"the loss is least at minus {name}, and not at {own}", negated(factors)
