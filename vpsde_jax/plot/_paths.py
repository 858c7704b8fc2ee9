"""Samples of a forward process, against the closed form."""

from typing import TYPE_CHECKING

import numpy as np

from .._core.inputs import Numbers, on_host
from .._schedules.base import Schedule
from ..verify._comparison import has_own_starts
from ._curves import unused_colours
from ._layout import TOWERING, add_title, legend, show_ticks, subplots

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@on_host
def paths(
    samples: Numbers, schedule: Schedule, x0: Numbers, ts: Numbers, ax: "Axes | None" = None
) -> "Axes":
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
    lines = ax.plot(
        times,
        values[:30].T,
        color=next(unused_colours(ax)),
        alpha=0.4,
        linewidth=0.6,
        marker="." if len(times) < 20 else "",
    )
    lines[0].set_label("paths")
    ax.plot(t, mean, color="black", label="exact mean")
    band, label = 2 * np.sqrt(variance), "exact ±2σ" if starts.size == 1 else "exact ±2 std"
    ax.fill_between(t, mean - band, mean + band, color="0.85", label=label)
    ax.set(xlabel="t", ylabel="x")
    add_title(ax, f"{schedule!r}, to t = {times[-1]:g}")
    return legend(ax)


@on_host
def moments(
    samples: Numbers, schedule: Schedule, x0: Numbers, ts: Numbers, ax: "Axes | None" = None
) -> "Axes":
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
    colours = unused_colours(ax)
    for name, (exact, observed, marker) in curves.items():
        colour = next(colours)
        ax.plot(t, exact, color=colour, label=f"exact {name}")
        ax.plot(
            times,
            observed,
            marker,
            color=colour,
            fillstyle="none",
            markevery=len(times) // 25 + 1,
            label=f"sample {name}",
        )
    if variance.max() > TOWERING * max(1, np.abs(mean).max()):
        ax.set_yscale("symlog")
        show_ticks(ax.yaxis)
    ax.set(xlabel="t", ylabel="mean and variance of x")
    add_title(ax, f"{schedule!r}, to t = {times[-1]:g}")
    return legend(ax)


def _first_coordinate(samples: Numbers, x0: Numbers, ts: Numbers) -> tuple[np.ndarray, np.ndarray]:
    """That of the samples, and that of the one start or of each path's."""
    values, starts = np.asarray(samples), np.asarray(x0)
    if not has_own_starts(values.shape, np.size(ts), starts.shape):
        starts = starts[None]
    return values.reshape(*values.shape[:2], -1)[:, :, 0], starts.reshape(len(starts), -1)[:, 0]


def _closed_form(schedule: Schedule, starts: np.ndarray, end: float) -> tuple[np.ndarray, ...]:
    """Times, and the mean and variance at each of a path from any of `starts`."""
    t = np.linspace(0, end, 400)
    alpha, variance = np.asarray(schedule.alpha(t)), np.asarray(schedule.variance(t))
    return t, alpha * starts.mean(dtype=float), alpha**2 * starts.var(dtype=float) + variance
