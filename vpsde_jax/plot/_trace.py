"""A sampler's states, call by call."""

from typing import TYPE_CHECKING

import numpy as np

from ..verify._report import Report
from ._curves import tell_apart, unused_colours
from ._layout import add_title, legend, subplots

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def trace(report: Report, ax: "Axes | None" = None) -> "Axes":
    """A sampler's signal and noise on one-point data, against those that each call names.

    Args:
        report: From `verify.sampler` or `verify.scheduler`.
        ax: Where to draw. By default, on a new figure.

    Returns:
        The Axes that were drawn on. A dotted line marks the first wrong call.
    """
    if not isinstance(report, Report) or not report.trace:
        raise ValueError(
            "This report has no trace. Pass one from verify.sampler or verify.scheduler, for a "
            "sampler that is not an inversion and calls the model on all paths at once."
        )
    ax = ax or subplots()[0]
    calls = [row for row in report.trace if row["call"] is not None and row["sigma"] > 0]
    numbers = [row["call"] for row in calls]
    lines, colours = [], unused_colours(ax)
    for found, due, label, marker in (
        ("signal", "alpha", "signal against α", "o"),
        ("noise", "sigma", "noise against σ", "s"),
    ):
        errors = [100 * (row[found] / row[due] - 1) if row[due] else np.nan for row in calls]
        lines += ax.plot(
            numbers, errors, color=next(colours), marker=marker, fillstyle="none", label=label
        )
    for row in report.trace:
        if row["first_wrong"] and row["call"] is None:
            ax.axvline(
                max(numbers, default=0) + 1, color="0.2", ls=":", label="the result is wrong"
            )
        elif row["first_wrong"]:
            label = f"first wrong call, which names {row['t']:.4g}"
            ax.axvline(row["call"], color="0.2", ls=":", label=label)
    # Rounding must not fill the picture of an exact sampler.
    bottom, top = ax.get_ylim()
    ax.set(xlabel="call of the model", ylabel="error in %", ylim=(min(bottom, -1), max(top, 1)))
    ax.axhline(0, color="0.8", zorder=0)
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    tell_apart(ax, lines)
    add_title(ax, f"{report.settings['schedule']}, to t = {report.settings['t_end']:g}")
    return legend(ax)
