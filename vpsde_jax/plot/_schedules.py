"""Schedules against time."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import numpy as np

from .._core.inputs import on_host
from .._schedules.base import Schedule, as_schedule
from ._curves import shared_colours, tell_apart
from ._layout import TOWERING, add_legend, add_title, show_ticks, subplots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Quantity = Literal["beta", "alpha_bar", "sigma", "diffusion", "log_snr"]

_SYMBOLS = {"beta": "β", "alpha_bar": "ᾱ", "sigma": "σ", "diffusion": "g", "log_snr": "log-SNR"}


@on_host
def schedules(
    named: Mapping[str, Schedule],
    quantity: Quantity = "alpha_bar",
    ax: "Axes | None" = None,
) -> "Axes":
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
    colours = shared_colours(ax, [(str(label), repr(each)) for label, each in named.items()])
    for (label, schedule), end, (colour, _) in zip(named.items(), ends, colours, strict=True):
        t = np.linspace(0, end, 1001)
        values = np.asarray(getattr(schedule, quantity)(t))
        lines += ax.plot(t, values, color=colour, label=str(label))
        peaks.append(values.max(initial=0, where=np.isfinite(values)))
    if quantity == "beta" and any(peaks):
        # β is 0 throughout where α = 1, and only symlog has a place for 0.
        ax.set_yscale("log" if all(peaks) else "symlog")
        show_ticks(ax.yaxis)
    elif quantity in ("sigma", "diffusion") and max(peaks) > TOWERING:
        ax.set_yscale("log", nonpositive="mask")
        show_ticks(ax.yaxis)
    if max(ends) > TOWERING * min(ends):
        # On a linear axis, the short schedules would be squeezed into a vertical line.
        ax.set_xscale("symlog", linthresh=min(ends))
        ax.set_xlim(-0.05 * min(ends), 1.1 * max(ends))
        show_ticks(ax.xaxis)
    ax.set(xlabel="t", ylabel=_SYMBOLS[quantity])
    tell_apart(ax, lines)
    subject = repr(*named.values()) if len(named) == 1 else "Schedules"
    add_title(ax, f"{subject}, to t = {max(ends):g}")
    return add_legend(ax, lines)
