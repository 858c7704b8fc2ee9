"""Figures. Each function draws on the Axes that it is given, or on new ones, and returns them."""

import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ._core.inputs import Numbers
from ._laws.closed_form import marginal
from ._schedules.base import Schedule
from .convergence._study import Study
from .verify._comparison import require_sample_shape

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["convergence", "cost", "moments", "paths", "schedules", "subplots"]

ErrorKind = Literal["strong", "weak"]

_QUANTITIES = {"beta": "β", "alpha_bar": "ᾱ", "log_snr": "log-SNR"}
_MARKERS = "os^vD<>pPX*h"


def subplots(columns: int = 1) -> list["Axes"]:
    """A row of Axes on a new figure."""
    try:
        pyplot = importlib.import_module("matplotlib.pyplot")
    except ImportError as error:
        raise ImportError(
            'Plots need matplotlib. Run `pip install matplotlib`, or `pip install ".[plot]"` in a '
            "checkout."
        ) from error
    _, axes = pyplot.subplots(
        1, columns, figsize=(4.8 * columns, 3.9), layout="constrained", squeeze=False
    )
    return list(axes[0])


def schedules(
    named: Mapping[str, Schedule],
    quantity: Literal["beta", "alpha_bar", "log_snr"] = "alpha_bar",
    ax: "Axes | None" = None,
) -> "Axes":
    """One curve for each schedule."""
    ax = ax or subplots()[0]
    lines = []
    for number, schedule in enumerate(named.values()):
        t = np.linspace(0, float(schedule.t_max), 1001)
        lines += ax.plot(t, getattr(schedule, quantity)(t), "--" if number % 2 else "-")
    ax.set(
        xlabel="t", ylabel=_QUANTITIES[quantity], yscale="log" if quantity == "beta" else "linear"
    )
    # A name may be a file's, in which $ must not start a formula.
    for text in ax.legend(lines, list(named)).get_texts():
        text.set_parse_math(False)
    return ax


def paths(
    samples: Numbers, schedule: Schedule, x0: Numbers, ts: Numbers, ax: "Axes | None" = None
) -> "Axes":
    """The first coordinate of up to 30 paths, over the exact mean and ±2σ."""
    ax = ax or subplots()[0]
    times, shown = np.asarray(ts), _first_coordinate(samples, x0, ts)[:30]
    lines = ax.plot(
        times,
        shown.T,
        color="C0",
        alpha=0.4,
        linewidth=0.6,
        marker="." if len(times) < 20 else "",
    )
    lines[0].set_label("paths")
    t, law = _closed_form(schedule, x0, times[-1])
    ax.plot(t, law.mean, color="black", label="exact mean")
    ax.fill_between(
        t, law.mean - 2 * law.std, law.mean + 2 * law.std, color="0.85", label="exact ±2σ"
    )
    ax.set(xlabel="t", ylabel="x")
    ax.legend(loc="lower left")
    return ax


def moments(
    samples: Numbers, schedule: Schedule, x0: Numbers, ts: Numbers, ax: "Axes | None" = None
) -> "Axes":
    """The sample mean and variance of the first coordinate, on the closed form's curves."""
    ax = ax or subplots()[0]
    times, values = np.asarray(ts), _first_coordinate(samples, x0, ts).astype(float)
    t, law = _closed_form(schedule, x0, times[-1])
    curves = {
        "mean": (law.mean, values.mean(axis=0)),
        "variance": (law.variance, values.var(axis=0)),
    }
    for number, (name, (exact, observed)) in enumerate(curves.items()):
        ax.plot(t, exact, color=f"C{number}", label=f"exact {name}")
        ax.plot(
            times,
            observed,
            "o",
            color=f"C{number}",
            fillstyle="none",
            markevery=len(times) // 25 + 1,
            label=f"sample {name}",
        )
    ax.set(xlabel="t")
    ax.legend(loc="center right")
    return ax


def convergence(
    studies: Sequence[Study], kind: ErrorKind = "strong", ax: "Axes | None" = None
) -> "Axes":
    """Error against steps, with reference slopes. Unstable step counts are left out."""
    ax = _errors(studies, [study.steps for study in studies], kind, ax)
    anchors: dict[float, tuple[Any, ...]] = {}
    for study in studies:
        order, error = getattr(study, f"{kind}_order"), getattr(study, f"{kind}_error")[-1]
        if np.isfinite(order):
            slope = round(2 * order) / 2
            anchors[slope] = min(
                anchors.get(slope, (np.inf,)), (error, study.steps[0], study.steps[-1])
            )
    for slope, (error, first, last) in anchors.items():
        steps = np.array([np.sqrt(first * last), last])
        ax.plot(steps, error / 2 * (last / steps) ** slope, ":", color="0.3")
        ax.annotate(
            f"order {slope:g}",
            (steps[0], error / 2 * (last / steps[0]) ** slope),
            ha="right",
            va="top",
            color="0.3",
        )
    ax.set(xlabel="steps")
    return ax


def cost(
    studies: Sequence[Study],
    seconds: Sequence[Numbers],
    kind: ErrorKind = "strong",
    ax: "Axes | None" = None,
) -> "Axes":
    """Error against the times that `convergence.seconds` measured for each study."""
    ax = _errors(studies, seconds, kind, ax)
    ax.set(xlabel="seconds")
    return ax


def _errors(
    studies: Sequence[Study], xs: Sequence[Any], kind: ErrorKind, ax: "Axes | None"
) -> "Axes":
    ax = ax or subplots()[0]
    for number, (study, x) in enumerate(zip(studies, xs, strict=True)):
        error = getattr(study, f"{kind}_error")
        error = np.where(study.unstable | (error <= 0), np.nan, error)
        marker = _MARKERS[number % len(_MARKERS)]
        ax.plot(
            x,
            error,
            marker=marker,
            fillstyle="none",
            label=f"{study.solver}: {getattr(study, kind)}",
        )
    if any(np.isfinite(line.get_ydata()).any() for line in ax.lines):
        ax.set(xscale="log", yscale="log")
        ax.tick_params(axis="x", which="minor", labelbottom=False)
    ax.set(ylabel=f"{kind} error")
    ax.legend(fontsize="small", title="solver: order", title_fontsize="small", loc="lower left")
    return ax


def _first_coordinate(samples: Numbers, x0: Numbers, ts: Numbers) -> np.ndarray:
    values = np.asarray(samples)
    require_sample_shape(values.shape, np.size(ts), np.shape(x0))
    return values.reshape(*values.shape[:2], -1)[:, :, 0]


def _closed_form(schedule: Schedule, x0: Numbers, end: float) -> tuple[np.ndarray, Any]:
    t = np.linspace(0, end, 400)
    return t, marginal(schedule, np.ravel(np.asarray(x0))[0], t)
