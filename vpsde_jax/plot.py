"""Figures. Each function draws on the Axes that it is given, or on new ones, and returns them."""

import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ._core.inputs import Numbers
from ._schedules.base import Schedule
from .convergence._study import Study
from .verify._comparison import has_own_starts
from .verify._report import Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["convergence", "cost", "moments", "paths", "schedules", "subplots", "trace"]

ErrorKind = Literal["strong", "weak"]
Quantity = Literal["beta", "alpha_bar", "sigma", "diffusion", "log_snr"]

_QUANTITIES = {"beta": "β", "alpha_bar": "ᾱ", "sigma": "σ", "diffusion": "g", "log_snr": "log-SNR"}
# On a linear axis, a curve this many times higher than the rest would flatten them.
_TOWERING = 20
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
    quantity: Quantity = "alpha_bar",
    ax: "Axes | None" = None,
) -> "Axes":
    """One curve for each schedule."""
    if quantity not in _QUANTITIES:
        raise ValueError(f"quantity must be one of {', '.join(_QUANTITIES)}, not {quantity!r}.")
    ax = ax or subplots()[0]
    lines, peaks = [], []
    for number, schedule in enumerate(named.values()):
        t = np.linspace(0, float(schedule.t_max), 1001)
        values = np.asarray(getattr(schedule, quantity)(t))
        lines += ax.plot(t, values, "--" if number % 2 else "-")
        peaks.append(values.max(initial=0, where=np.isfinite(values)))
    if quantity == "beta" and any(peaks):
        # β is 0 throughout where α = 1, and only symlog has a place for 0.
        ax.set_yscale("log" if all(peaks) else "symlog")
    elif quantity in ("sigma", "diffusion") and max(peaks, default=0) > _TOWERING:
        ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="t", ylabel=_QUANTITIES[quantity])
    # A name may be a file's, in which $ must not start a formula.
    for text in ax.legend(lines, list(named)).get_texts():
        text.set_parse_math(False)
    return ax


def paths(
    samples: Numbers, schedule: Schedule, x0: Numbers, ts: Numbers, ax: "Axes | None" = None
) -> "Axes":
    """The first coordinate of up to 30 paths, over the exact mean and ±2σ.

    If `x0` has one row for each path, the mean and the std are those of all paths together.
    """
    ax = ax or subplots()[0]
    times, (values, starts) = np.asarray(ts), _first_coordinate(samples, x0, ts)
    lines = ax.plot(
        times,
        values[:30].T,
        color="C0",
        alpha=0.4,
        linewidth=0.6,
        marker="." if len(times) < 20 else "",
    )
    lines[0].set_label("paths")
    t, mean, variance = _closed_form(schedule, starts, times[-1])
    ax.plot(t, mean, color="black", label="exact mean")
    band, label = 2 * np.sqrt(variance), "exact ±2σ" if starts.size == 1 else "exact ±2 std"
    ax.fill_between(t, mean - band, mean + band, color="0.85", label=label)
    ax.set(xlabel="t", ylabel="x")
    _legend_above_data(ax, columns=3)
    return ax


def moments(
    samples: Numbers, schedule: Schedule, x0: Numbers, ts: Numbers, ax: "Axes | None" = None
) -> "Axes":
    """The sample mean and variance of the first coordinate, on the closed form's curves.

    `x0` is one start, or has one row for each path.
    """
    ax = ax or subplots()[0]
    times, (values, starts) = np.asarray(ts), _first_coordinate(samples, x0, ts)
    t, mean, variance = _closed_form(schedule, starts, times[-1])
    curves = {
        "mean": (mean, values.mean(axis=0, dtype=float)),
        "variance": (variance, values.var(axis=0, dtype=float)),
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
    if variance.max() > _TOWERING * max(1, np.abs(mean).max()):
        ax.set_yscale("symlog")
    ax.set(xlabel="t")
    _legend_above_data(ax, columns=2)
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


def trace(report: Report, ax: "Axes | None" = None) -> "Axes":
    """A sampler's signal and noise on one-point data, against those that each call names."""
    if not report.trace:
        raise ValueError(
            "This report has no trace. Pass one from verify.sampler or verify.scheduler, for a "
            "sampler that is not an inversion and calls the model on all paths at once."
        )
    ax = ax or subplots()[0]
    calls = [row for row in report.trace if row["call"] is not None and row["sigma"] > 0]
    numbers = [row["call"] for row in calls]
    for found, due, label, marker in (
        ("signal", "alpha", "signal against α", "o"),
        ("noise", "sigma", "noise against σ", "s"),
    ):
        errors = [100 * (row[found] / row[due] - 1) if row[due] else np.nan for row in calls]
        ax.plot(numbers, errors, marker=marker, markersize=4, fillstyle="none", label=label)
    for row in report.trace:
        if row["first_wrong"] and row["call"] is None:
            ax.axvline(max(numbers, default=0) + 1, color="C3", ls=":", label="the result is wrong")
        elif row["first_wrong"]:
            label = f"first wrong call, which names {row['t']:.4g}"
            ax.axvline(row["call"], color="C3", ls=":", label=label)
    # Rounding must not fill the picture of an exact sampler.
    bottom, top = ax.get_ylim()
    ax.set(xlabel="call of the model", ylabel="error in %", ylim=(min(bottom, -1), max(top, 1)))
    ax.axhline(0, color="0.8", zorder=0)
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    _legend_above_data(ax, columns=2)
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


def _legend_above_data(ax: "Axes", columns: int) -> None:
    """No corner is free of data for every process, so add a strip at the top."""
    scale = ax.yaxis.get_transform()
    bottom, top = scale.transform(np.array(ax.get_ylim()))
    ax.set_ylim(*scale.inverted().transform(np.array([bottom, top + 0.18 * (top - bottom)])))
    ax.legend(loc="upper center", ncols=columns, fontsize="small")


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
