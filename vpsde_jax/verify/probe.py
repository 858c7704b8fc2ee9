"""Judge an `add_noise` function by calling it on unit inputs, with no sampling."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..inputs import first_index, require_real
from ..schedules.base import Schedule, as_schedule
from ..schedules.discrete import Discrete
from ..tables import Row
from .evidence import spread
from .mistakes import diagnose, rounded_betas
from .reference import Coefficients, Reference
from .report import Report, run_settings

AddNoise = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]

_WIDTH = 5
_FLOAT32, _HALF = 4e-6, 0.03  # Relative errors that a few operations in each can make.


def noising(add_noise: AddNoise, schedule: Schedule) -> Report:
    """Check that `add_noise(x0, noise, t)` is α(t)·x0 + σ(t)·noise, to float32 rounding.

    It is called with NumPy arrays of shapes (B, d), (B, d) and (B,). For a `Discrete`, t holds
    integer indices, and all are tried. Otherwise it holds float32 times across the range.
    """
    times, labels = _probed_times(as_schedule(schedule))
    settings = run_settings(schedule=repr(schedule), times_probed=len(times))
    random = np.random.default_rng(0)

    def failed(cause: str, diagnosis: str, rows: list[Row], detail: str = "") -> Report:
        message = f"{diagnosis}.{detail}"
        return Report("fail", message, rows, settings, cause=cause, diagnosis=diagnosis)

    def place(index: int) -> str:
        return f"index {index}" if isinstance(schedule, Discrete) else f"t = {times[index]:.6g}"

    with np.errstate(all="ignore"):
        if isinstance(schedule, Discrete) and _reads_past_the_end(add_noise, labels):
            return failed("coefficients", "an index off by one: the last reads past the table", [])
        # On a square batch, t broadcast along the wrong axis gives a result and not an exception.
        if (mixup := _batch_mixup(add_noise, labels[spread(len(labels), _WIDTH)])) is not None:
            return failed("batch", mixup, [])
        # Out of order, so that ignoring t for the position in the batch cannot pass.
        order = random.permutation(len(times))
        observed = np.empty((2, len(times)))
        observed[:, order] = _unit_responses(add_noise, labels[order])[:, :, 0]
        true = Reference.at(schedule, times)
        misfit = true.misfit(observed).max(axis=0)
        worst = int(misfit.argmax())
        rows = _rows(observed, true, labels, np.union1d(spread(len(times), 6), [worst]))
        if not np.isfinite(observed).all():
            index = first_index(~np.isfinite(observed))[1]
            return failed("non-finite", f"the result is NaN or infinite at {place(index)}", rows)

        # Large values show clipping.
        x0, noise = random.normal(size=(2, len(times), _WIDTH)) * [0.1, 1, 1, 4, 30]
        terms = observed[:, :, None] * np.array([x0, noise], np.float32)
        residual = np.abs(_call(add_noise, x0, noise, labels) - terms.sum(axis=0))
        nonlinearity = np.nan_to_num(residual / (np.abs(terms).sum(axis=0) + 0.1), nan=np.inf).max(
            axis=1
        )
        if nonlinearity.max() > (_HALF if misfit[worst] > 1 else _FLOAT32):
            where = place(int(nonlinearity.argmax()))
            diagnosis = (
                f"not linear: the result is not a·x0 + b·noise, worst at {where}. It may clip, add "
                "an offset, mix examples, draw noise of its own or compute in low precision"
            )
            return failed("linearity", diagnosis, rows)
        if (mistake := rounded_betas(observed, schedule)) is not None:
            return failed("coefficients", mistake, rows)
        if misfit[worst] > 1:
            where = f"worst at {place(worst)}"
            if (mistake := diagnose(observed, schedule, times)) is None:
                return failed("coefficients", f"no known mistake fits, and it is {where}", rows)
            return failed("coefficients", mistake, rows, f" It is {where}.")
    message = (
        f"add_noise is α·x0 + σ·noise at all {len(times):,} times probed, to float32 rounding."
    )
    return Report("pass", message, rows, settings)


def _probed_times(schedule: Schedule) -> tuple[np.ndarray, np.ndarray]:
    """The times in float64, and as `add_noise` is given them."""
    if isinstance(schedule, Discrete):
        return schedule.times, np.arange(len(schedule.times))
    fractions = np.union1d(np.geomspace(1e-5, 1e-3, 20, endpoint=False), np.arange(1, 1001) / 1000)
    labels = (fractions * float(schedule.t_max)).astype(np.float32)
    labels = labels[np.isfinite(schedule.beta(labels))]
    return labels.astype(np.float64), labels


def _call(add_noise: AddNoise, x0: np.ndarray, noise: np.ndarray, t: np.ndarray) -> np.ndarray:
    result = add_noise(x0.astype(np.float32), noise.astype(np.float32), t.copy())
    # Unlike np.asarray, tolist works on a tensor of any framework, device and precision.
    values = np.asarray(result.tolist() if hasattr(result, "tolist") else result)
    if values.shape != x0.shape:
        raise ValueError(
            f"add_noise must return one array shaped like x0, {x0.shape}, not {values.shape}. "
            "Wrap it if it returns more, or expects other axes."
        )
    require_real(values.dtype, "The result of add_noise")
    return values.astype(np.float64)


def _unit_responses(add_noise: AddNoise, t: np.ndarray, width: int = _WIDTH) -> np.ndarray:
    ones, zeros = np.ones((len(t), width)), np.zeros((len(t), width))
    return np.stack([_call(add_noise, ones, zeros, t), _call(add_noise, zeros, ones, t)])


def _reads_past_the_end(add_noise: AddNoise, indices: np.ndarray) -> bool:
    def raises(index: int) -> bool:
        try:
            _unit_responses(add_noise, np.full(_WIDTH, index))
        except IndexError:
            return True
        return False

    return raises(indices[-1]) and not raises(indices[-1] - 1)


def _batch_mixup(add_noise: AddNoise, t: np.ndarray) -> str | None:
    """How the examples in a batch fail to get their own t, if they do."""

    def same(one: np.ndarray, other: np.ndarray) -> bool:
        return np.allclose(one, other, rtol=_FLOAT32, atol=_FLOAT32, equal_nan=True)

    size = len(t)
    mixed, again = (_unit_responses(add_noise, t, size) for _ in range(2))
    if not same(mixed, again):
        return "not linear: the result changes from call to call, so it draws noise of its own"
    alone = np.stack(
        [_unit_responses(add_noise, np.full_like(t, time), size)[:, i] for i, time in enumerate(t)],
        axis=1,
    )
    if same(mixed, alone):
        return None
    if same(mixed, alone.swapaxes(1, 2)):
        return (
            "t is broadcast along the wrong axis: each coordinate, not each example, gets its own t"
        )
    return "the examples do not each get their own t: one's result depends on the others' times"


def _rows(
    observed: Coefficients, true: Reference, labels: np.ndarray, shown: np.ndarray
) -> list[Row]:
    return [
        {
            "t": labels[i].item(),
            "alpha": true.exact[0, i],
            "x0_factor": observed[0, i],
            "sigma": true.exact[1, i],
            "noise_factor": observed[1, i],
        }
        for i in shown
    ]
