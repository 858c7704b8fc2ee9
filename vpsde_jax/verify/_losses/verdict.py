"""The verdict on a training loss. A pass needs a known weighting, or one that is claimed."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np

from ..._core.formatting import Row
from ..._core.inputs import from_torch, on_host
from ..._schedules.base import Schedule, as_schedule
from .._formulas.probe import Defect, as_shape
from .._report import Report, run_settings
from .draws import ALLOWANCE, collect, judge_times, require_marginal
from .stand_in import NAMES, Column, Loss, Prediction, StandIn, Unreadable
from .target import require_true_target
from .weightings import Weighting, identify, known_weightings, wrong_weightings
from .weights import Weights

_BINS, _FURTHEST = 48, 20  # Of the log-SNR, in a report's table.


@on_host
def loss(
    loss: Loss,
    schedule: Schedule,
    *,
    predicts: Prediction,
    weight: Callable[[np.ndarray], Any] | None = None,
    times: Any = None,
    shape: Sequence[int] | None = None,
) -> Report:
    """Judge a training step: its noising, its target, its weights and its draw of times.

    Args:
        loss: `loss(network, x0)` is given a float32 NumPy batch of any length. It draws its own
            times and noise, calls `network(xt, t)`, and returns a number or one for each example.
            The network answers in the framework of `xt`. On a table, t is an index.
        schedule: The process that it should follow.
        predicts: What the network is meant to give: "noise", "x0", "velocity" or "score".
        weight: The intended weight on the squared error in x₀, up to a factor, as a function of a
            NumPy array of SNRs. By default, any known weighting passes.
        times: The intended distribution of the t that the network is told, as a frozen SciPy
            distribution. By default, only the range of the times is judged.
        shape: One example's shape. By default it is the first that the loss takes, of a small
            image, a vector, a sequence and a video.

    Returns:
        A `Report`, whose `weighting` names the weights. Its rows give the weight and the density
        of times over the log-SNR. It is inconclusive if the weighting is unknown and unclaimed, or
        the loss cannot be read.

    Raises:
        ValueError: If the loss raises an exception, or takes none of the shapes tried.
    """
    _require_claims(loss, predicts, weight, times)
    schedule, shape = as_schedule(schedule), None if shape is None else as_shape(shape)
    settings = run_settings(schedule=repr(schedule), predicts=predicts, shape=shape)
    rows: list[Row] = []
    name = None
    try:
        with np.errstate(all="ignore"):
            stand_in = StandIn(loss, schedule, shape)
            settings = run_settings(**settings | {"shape": stand_in.shape})
            draws = collect(stand_in, predicts)
            require_marginal(stand_in, draws)
            weights = Weights(stand_in, predicts, draws)
            require_true_target(weights)
            rows, name = _rows(weights), identify(weights, known_weightings(weights))
            on_times = judge_times(stand_in, draws, times)
            on_weights = _judge_weights(weights, name, weight)
            weights.require_one_term()
    except Defect as defect:
        cause, diagnosis = defect.cause, defect.diagnosis
        message = f"{diagnosis}.{defect.detail}"
        return Report("fail", message, rows, settings, cause, diagnosis, weighting=name)
    except Unreadable as doubt:
        return Report(
            "inconclusive", f"Nothing failed, but {doubt}.", rows, settings, weighting=name
        )
    error = "a squared" if weights.power == 2 else "an absolute or Huber"
    message = (
        f"x_t is the marginal of the time that the network is told, and the loss is {error} error "
        f"in {NAMES[predicts]}. {on_weights} {on_times}"
    )
    return Report("pass", message, rows, settings, weighting=name)


def _require_claims(loss: Any, predicts: Any, weight: Any, times: Any) -> None:
    if not callable(loss):
        raise ValueError(f"loss must be a function (network, x0), not {loss!r}.")
    if predicts not in get_args(Prediction):
        raise ValueError(f"predicts must be one of {get_args(Prediction)}, not {predicts!r}.")
    if weight is not None and not callable(weight):
        raise ValueError(
            f"weight must be a function of the SNR, such as lambda snr: snr + 1, not {weight!r}."
        )
    if times is not None and not hasattr(times, "dist"):
        raise ValueError(
            "times must be a frozen SciPy distribution, such as scipy.stats.randint(0, 1000) or "
            f"scipy.stats.uniform(0, 1), not {times!r}."
        )


def _judge_weights(weights: Weights, name: str | None, claim: Callable[..., Any] | None) -> str:
    """A sentence on the weights, if they are as claimed or, with no claim, have a known `name`."""
    meant = [each for each in known_weightings(weights) if len(each.ranges) == 1]
    if claim is None and name is not None:
        return f"Its weighting is {name}."
    if claim is not None:
        meant = [_claimed(weights, claim)]
        if identify(weights, meant):
            return f"Its weighting is as claimed{f', and is {name}' if name else ''}."

    weights.require_own_weights()
    mistake = identify(weights, wrong_weightings(weights, meant)) if name is None else None
    if name is None and mistake is None:
        weights.require_steady_weights()
    if claim is not None:
        raise Defect("weights", _against_claim(weights, meant[0], mistake or name))
    if mistake is not None:
        raise Defect(
            "weights", f"wrong weights: {mistake}", " If that is meant, claim it as weight=."
        )
    raise Unreadable(
        "its weighting is not a known one. The table shows it. Pass the one that you intend as "
        "weight=, a function of the SNR that gives the weight on the squared error in x₀"
    )


def _claimed(weights: Weights, claim: Callable[..., Any]) -> Weighting:
    def function(t: Column) -> Column:
        return np.broadcast_to(np.asarray(from_torch(claim(weights.snr(t))), float), t.shape)

    try:
        values = function(weights.draws.times)
    except Exception as error:
        raise ValueError(f"weight must map a NumPy array of SNRs to weights: {error!r}") from error
    if (values < 0).any() or not (values > 0).any():
        raise ValueError("weight must give weights that are not negative, and not all 0.")
    return Weighting("the claimed weighting", function)


def _against_claim(weights: Weights, claim: Weighting, found: str | None) -> str:
    t, _, _, blur, sizes, _ = weights.readings
    t = t[(sizes == sizes.max()) & (blur < 5 * ALLOWANCE)]
    ratios = weights.on_x0(t) / claim.function(t)
    ratios /= np.nanmedian(ratios)
    worst = np.nanargmax(abs(np.log(ratios)))
    return (
        f"the weights are not those claimed{f': {found}' if found else ''}. At "
        f"{weights.stand_in.host.describe(t[worst])}, where the SNR is "
        f"{weights.snr(t[worst]):.3g}, the weight is {ratios[worst]:.3g} times the claimed one"
    )


def _rows(weights: Weights) -> list[Row]:
    """The weight, the density of the log-SNR, and their product as a weight on the error in ε."""
    host, times = weights.stand_in.host, weights.draws.times
    if host.entries is not None:
        # An index stands for the times around it, or else the density would be a row of spikes.
        times = times + weights.stand_in.random.uniform(-0.5, 0.5, len(times)) / host.entries
    log_snrs = np.log(weights.snr(times))
    span = np.quantile(log_snrs, [0.002, 0.998]).clip(-_FURTHEST, _FURTHEST)
    counts, edges = np.histogram(log_snrs, _BINS, tuple(span))
    centres, width = (edges[1:] + edges[:-1]) / 2, edges[1] - edges[0]
    t = host.time_at_level(np.exp(-centres / 2))
    weight, density = weights.on_x0(t), counts / (len(times) * width)
    objective = weight / weights.snr(t) * density
    columns = {
        "t": host.name_of(t),
        "log_snr": centres,
        "weight": weight / weights.on_x0(host.time_at_level(np.ones(1))),
        "density": density,
        "objective": objective / np.interp(0, centres[counts > 0], objective[counts > 0]),
    }
    return [{name: float(values[i]) for name, values in columns.items()} for i in range(_BINS)]
