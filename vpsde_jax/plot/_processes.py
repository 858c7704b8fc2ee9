"""A forward process against time: its schedule, and samples beside the closed form."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
lazy from matplotlib.axes import Axes

from .._core.inputs import Numbers, on_host
from .._schedules.base import Schedule, as_schedule
from ..verify._comparison import has_own_starts
from ._layout import add_legend, add_title, legend, show_ticks, style_of, subplots

Quantity = Literal["beta", "alpha_bar", "sigma", "diffusion", "log_snr"]

_SYMBOLS = {"beta": "β", "alpha_bar": "ᾱ", "sigma": "σ", "diffusion": "g", "log_snr": "log-SNR"}
# On a linear axis, a curve this many times higher or longer than the rest would flatten them.
_WIDE_RANGE = 20
# More paths than this, or more markers on one curve, would hide each other.
_MOST_PATHS, _MOST_MARKERS = 30, 25
_POINTS = 1001  # On an exact curve: about one for each pixel.


@on_host
def schedules(
    named: Mapping[str, Schedule], quantity: Quantity = "alpha_bar", ax: Axes | None = None
) -> Axes:
    """One curve for each schedule, from t = 0 to its `t_max`.

    Args:
        named: The schedules, each under its label.
        quantity: The method to draw: "beta", "alpha_bar", "sigma", "diffusion" or "log_snr".
        ax: Where to draw. By default, on a new figure.

    Returns:
        The Axes that were drawn on.
    """
    if quantity not in _SYMBOLS:
        raise ValueError(f"quantity must be one of {', '.join(_SYMBOLS)}, not {quantity!r}.")
    if not isinstance(named, Mapping) or not named:
        raise ValueError(
            f'named must map labels to schedules, as {{"linear": Linear()}} does, not be {named!r}.'
        )
    ends = [float(as_schedule(schedule).t_max) for schedule in named.values()]
    ax = ax or subplots()[0]
    lines, peaks = [], []
    for (label, schedule), end in zip(named.items(), ends, strict=True):
        t = np.linspace(0, end, _POINTS)
        values = np.asarray(getattr(Schedule, quantity)(schedule, t))
        style: dict[str, Any] = style_of(ax, str(label)) | {"marker": ""}
        lines += ax.plot(t, values, label=str(label), **style)
        peaks.append(values.max(initial=0, where=np.isfinite(values)))
    if quantity == "beta" and any(peaks):
        # β is 0 throughout where α = 1, and only symlog has a place for 0.
        ax.set_yscale("log" if all(peaks) else "symlog")
        show_ticks(ax.yaxis)
    elif quantity in ("sigma", "diffusion") and max(peaks) > _WIDE_RANGE:
        ax.set_yscale("log", nonpositive="mask")
        show_ticks(ax.yaxis)
    if max(ends) > _WIDE_RANGE * min(ends):
        # On a linear axis, the short schedules would be squeezed into a vertical line.
        ax.set_xscale("symlog", linthresh=min(ends))
        # symlog's own margins would reach far below t = 0.
        ax.set_xlim(-0.05 * min(ends), 1.1 * max(ends))
        show_ticks(ax.xaxis)
    ax.set(xlabel="t", ylabel=_SYMBOLS[quantity])
    subject = repr(*named.values()) if len(named) == 1 else "Schedules"
    add_title(ax, f"{subject}, to t = {max(ends):g}")
    return add_legend(ax, lines)


@on_host
def paths(
    samples: Numbers, schedule: Schedule, x0: Numbers, ts: Numbers, ax: Axes | None = None
) -> Axes:
    """The first coordinate of up to 30 paths, over the exact mean and ±2σ.

    Args:
        samples: Paths of shape (paths, len(ts), ...), as `simulate` returns them.
        schedule: The process whose closed form is drawn.
        x0: The start, or one row for each path. With rows, the mean and the std are those of all
            paths together.
        ts: The times at which the paths were saved.
        ax: Where to draw. By default, on a new figure.

    Returns:
        The Axes that were drawn on.
    """
    times, (values, starts) = np.asarray(ts), _first_coordinate(samples, x0, ts)
    t, mean, variance = _closed_form(schedule, starts, times[-1])
    ax = ax or subplots()[0]
    colour, marker = style_of(ax, "paths")["color"], "." if len(times) < _MOST_MARKERS else ""
    lines = ax.plot(times, values[:_MOST_PATHS].T, color=colour, marker=marker, alpha=0.4, lw=0.6)
    lines[0].set_label("paths")
    ax.plot(t, mean, color="black", label="exact mean")
    band, label = 2 * np.sqrt(variance), "exact ±2σ" if starts.size == 1 else "exact ±2 std"
    ax.fill_between(t, mean - band, mean + band, color="0.85", label=label)
    ax.set(xlabel="t", ylabel="x")
    add_title(ax, f"{schedule!r}, to t = {times[-1]:g}")
    return legend(ax)


@on_host
def moments(
    samples: Numbers, schedule: Schedule, x0: Numbers, ts: Numbers, ax: Axes | None = None
) -> Axes:
    """The sample mean and variance of the first coordinate, on the closed form's curves.

    Args:
        samples: Paths of shape (paths, len(ts), ...), as `simulate` returns them.
        schedule: The process whose closed form is drawn.
        x0: The start, or one row for each path. With rows, the mean and the variance are those of
            all paths together.
        ts: The times at which the paths were saved.
        ax: Where to draw. By default, on a new figure.

    Returns:
        The Axes that were drawn on.
    """
    times, (values, starts) = np.asarray(ts), _first_coordinate(samples, x0, ts)
    t, mean, variance = _closed_form(schedule, starts, times[-1])
    curves = {
        "mean": (mean, values.mean(axis=0, dtype=float), "o"),
        "variance": (variance, values.var(axis=0, dtype=float), "s"),
    }
    ax = ax or subplots()[0]
    markers: dict[str, Any] = {"fillstyle": "none", "markevery": len(times) // _MOST_MARKERS + 1}
    for name, (exact, observed, marker) in curves.items():
        colour = style_of(ax, name)["color"]
        ax.plot(t, exact, color=colour, label=f"exact {name}")
        ax.plot(times, observed, marker, color=colour, label=f"sample {name}", **markers)
    if variance.max() > _WIDE_RANGE * max(1, np.abs(mean).max()):
        ax.set_yscale("symlog")
        show_ticks(ax.yaxis)
    ax.set(xlabel="t", ylabel="mean and variance of x")
    add_title(ax, f"{schedule!r}, to t = {times[-1]:g}")
    return legend(ax)


def _first_coordinate(samples: Numbers, x0: Numbers, ts: Numbers) -> tuple[np.ndarray, np.ndarray]:
    """The samples' first coordinate, and that of the start, or of each path's start."""
    values, starts = np.asarray(samples), np.asarray(x0)
    if not has_own_starts(values.shape, np.size(ts), starts.shape):
        starts = starts[None]
    return values.reshape(*values.shape[:2], -1)[:, :, 0], starts.reshape(len(starts), -1)[:, 0]


def _closed_form(schedule: Schedule, starts: np.ndarray, end: float) -> tuple[np.ndarray, ...]:
    """Times up to `end`, and the mean and variance of paths whose start is drawn from `starts`."""
    t = np.linspace(0, end, _POINTS)
    alpha, variance = np.asarray(schedule.alpha(t)), np.asarray(schedule.variance(t))
    return t, alpha * starts.mean(dtype=float), alpha**2 * starts.var(dtype=float) + variance
