"""Errors: a study's against its cost, a sampler's call by call, and a loss's weights on them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float
lazy from matplotlib.axes import Axes
lazy from matplotlib.lines import Line2D

from .._core.inputs import Numbers, on_host
from ..convergence._study import Study
from ..verify._report import Report
from ._layout import add_legend, add_title, legend, show_ticks, style_of, subplots

ErrorKind = Literal["strong", "weak"]
Studies = Study | Sequence[Study] | Mapping[str, Study]


def convergence(studies: Studies, kind: ErrorKind | None = None, ax: Axes | None = None) -> Axes:
    """Error against steps, or for samplers against model calls, with a slope for each order.

    Unstable counts and errors of 0 are left out. A sampled error has a bar for its interval.

    Args:
        studies: A study or a list of them, each labelled with its solver's name. For labels of your
            own, pass a dictionary from label to study.
        kind: "strong" or "weak". By default strong, unless a stochastic sampler is among the
            studies, since that has no strong error.
        ax: Where to draw. By default, on a new figure.

    Returns:
        The Axes that were drawn on.
    """
    labels, listed = _labelled(studies)
    kind = _as_kind(kind, listed)
    xs = [study.steps if study.evaluations is None else study.evaluations for study in listed]
    ax = ax or subplots()[0]
    lines = _draw_errors(ax, labels, listed, xs, kind)
    _draw_slopes(ax, lines, [getattr(study, kind).value for study in listed])
    return _finish(ax, lines, "steps" if listed[0].evaluations is None else "model calls")


@on_host
def cost(
    studies: Studies,
    seconds: Sequence[Numbers],
    kind: ErrorKind | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Error against measured time.

    Args:
        studies: A study, a list of them, or a dictionary from label to study.
        seconds: A list with one array for each study, in the same order. An array holds the time
            at each of the study's `steps`, as `convergence.seconds` measures it.
        kind: "strong" or "weak". By default strong, unless a stochastic sampler is among the
            studies.
        ax: Where to draw. By default, on a new figure.

    Returns:
        The Axes that were drawn on.
    """
    labels, listed = _labelled(studies)
    kind = _as_kind(kind, listed)
    xs = [np.asarray(times) for times in seconds]
    given, wanted = [x.shape for x in xs], [study.steps.shape for study in listed]
    if given != wanted:
        raise ValueError(
            f"seconds must be a list with one array for each study, and one time for each of its "
            f"step counts. That is the shapes {wanted}, not {given}."
        )
    ax = ax or subplots()[0]
    return _finish(ax, _draw_errors(ax, labels, listed, xs, kind), "seconds")


def trace(report: Report, ax: Axes | None = None) -> Axes:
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
    for found, right, label in (
        ("signal", "alpha", "signal against α"),
        ("noise", "sigma", "noise against σ"),
    ):
        errors = [100 * (row[found] / row[right] - 1) if row[right] else np.nan for row in calls]
        ax.plot(numbers, errors, label=label, **style_of(ax, label))
    for row in (row for row in report.trace if row["first_wrong"]):
        if row["call"] is None:
            x, label = max(numbers, default=0) + 1, "the result is wrong"
        else:
            x, label = row["call"], f"first wrong call, which names {row['t']:.4g}"
        ax.axvline(x, color="0.2", linestyle="dotted", label=label)
    # Rounding must not fill the picture of an exact sampler.
    bottom, top = ax.get_ylim()
    ax.set(xlabel="call of the model", ylabel="error in %", ylim=(min(bottom, -1), max(top, 1)))
    ax.axhline(0, color="0.8", zorder=0)
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    add_title(ax, f"{report.settings['schedule']}, to t = {report.settings['t_end']:g}")
    return legend(ax)


def loss(reports: Report | Sequence[Report] | Mapping[str, Report], ax: Axes | None = None) -> Axes:
    """Each loss's weight on the error in ε, times its density of times, over the log-SNR.

    Every curve is scaled to 1 at a log-SNR of 0. Losses with one curve have one objective.

    Args:
        reports: A report from `verify.loss` or a list of them, each labelled with its weighting and
            its schedule. For labels of your own, pass a dictionary from label to report.
        ax: Where to draw. By default, on a new figure.

    Returns:
        The Axes that were drawn on.
    """
    given = reports.values() if isinstance(reports, Mapping) else reports
    listed: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    tables = [report.rows if isinstance(report, Report) else [] for report in listed]
    if not tables or not all(rows and "objective" in rows[0] for rows in tables):
        raise ValueError(
            "reports must come from verify.loss, and have weights. Those are read only once the "
            "noising and the target are right."
        )
    own = (
        f"{each.weighting or 'unknown weights'}, on {each.settings['schedule']}" for each in listed
    )
    labels = map(str, reports) if isinstance(reports, Mapping) else own
    ax, lines = ax or subplots()[0], []
    for label, rows in zip(labels, tables, strict=True):
        log_snr, objective = ([row[name] for row in rows] for name in ("log_snr", "objective"))
        lines += ax.plot(log_snr, objective, label=label, **style_of(ax, label), markevery=8)
    ax.set(xlabel="log-SNR", ylabel="weight on the error in ε × density")
    ax.set_yscale("log", nonpositive="mask")
    show_ticks(ax.yaxis)
    add_title(ax, "Training objectives")
    return add_legend(ax, lines)


def _labelled(studies: Studies) -> tuple[list[str], list[Study]]:
    """The label of each study, and the studies as a list."""
    given = studies.values() if isinstance(studies, Mapping) else studies
    listed = list(given) if np.iterable(given) else [given]  # type: ignore[arg-type]
    if not listed or not all(isinstance(study, Study) for study in listed):
        raise ValueError(
            "studies must be a Study from convergence.exact, sampled or sampler, a list of them, "
            f"or a dictionary from label to Study. It holds {[type(s).__name__ for s in listed]}."
        )
    if len({study.evaluations is None for study in listed}) > 1:
        raise ValueError(
            "Studies of solvers and of samplers have different units on both axes. Draw them on "
            "separate Axes, from plot.subplots(2)."
        )
    if isinstance(studies, Mapping):
        return [str(label) for label in studies], listed
    settings = _settings(listed)[1]
    return [study.solver + own for study, own in zip(listed, settings, strict=True)], listed


def _as_kind(kind: ErrorKind | None, studies: list[Study]) -> ErrorKind:
    stochastic = [study.solver for study in studies if study.strong.status == "not measured"]
    if kind is None:
        return "weak" if stochastic else "strong"
    if kind not in ("strong", "weak"):
        raise ValueError(f'kind must be "strong" or "weak", not {kind!r}.')
    if kind == "strong" and len(stochastic) == len(studies):
        raise ValueError(
            f'{stochastic[0]} is a stochastic sampler, so it has no strong error. Pass kind="weak".'
        )
    return kind


def _draw_errors(
    ax: Axes, labels: list[str], studies: list[Study], xs: list[np.ndarray], kind: ErrorKind
) -> list[Line2D]:
    lines = []
    for label, study, x in zip(labels, studies, xs, strict=True):
        error, order = getattr(study, f"{kind}_error"), getattr(study, kind)
        drawn = ~study.unstable & (error > 0) & np.isfinite(error)
        outcome = f"order {order}" if drawn.any() else f"{order}, so not drawn"
        style = style_of(ax, label)
        lines += ax.plot(x, np.where(drawn, error, np.nan), label=f"{label}: {outcome}", **style)
        if study.intervals and drawn.any():
            ax.vlines(x[drawn], *_bounds(study, kind)[drawn].T, color=style["color"], alpha=0.5)
    ax.set(ylabel=f"{kind} error" if studies[0].evaluations is None else f"{kind} error, in σ")
    add_title(ax, _settings(studies)[0])
    return lines


def _settings(studies: list[Study]) -> tuple[str, list[str]]:
    """The schedule and the end time: what all share, for the title, and what each has alone."""
    shared, own = [], [""] * len(studies)
    for values in ([repr(s.schedule) for s in studies], [f"to t = {s.t:.6g}" for s in studies]):
        if len(set(values)) == 1:
            shared.append(values[0])
        else:
            own = [f"{earlier}, {value}" for earlier, value in zip(own, values, strict=True)]
    return ", ".join(shared), own


def _bounds(study: Study, kind: ErrorKind) -> Float[np.ndarray, "counts 2"]:
    """The ends of each error's confidence interval."""
    if kind == "strong":
        return study.intervals["strong_error"]
    # The weak error is the sum of two sizes, and a size may be 0 if its interval spans 0.
    parts = np.stack([study.intervals["mean_error"], study.intervals["variance_error"]])
    least, most = abs(np.clip(0, parts[..., 0], parts[..., 1])), abs(parts).max(axis=-1)
    return np.column_stack([least.sum(axis=0), most.sum(axis=0)])


def _draw_slopes(ax: Axes, lines: list[Line2D], orders: list[float]) -> None:
    """One grey line for each order, under the end of the lowest curve that has that order."""
    curves: dict[float, list[np.ndarray]] = {}
    for line, order in zip(lines, orders, strict=True):
        points = np.asarray(line.get_xydata())
        points = points[np.isfinite(points[:, 1])]
        if np.isfinite(order) and len(points):
            # Orders of SDE solvers come in halves.
            curves.setdefault(round(2 * order) / 2, []).append(points)
    for number, slope in enumerate(sorted(curves)):
        label = f"slope of order {slope:g}"
        if any(line.get_label() == label for line in ax.lines):
            continue
        lowest = min(curves[slope], key=lambda points: points[-1, 1] * points[-1, 0] ** slope)
        first, (last, error) = lowest[0, 0], lowest[-1]
        x = np.array([np.sqrt(first * last), last])  # The second half, on a logarithmic axis.
        dashes = (1 + 4 * number, 2)  # Longer for each higher order.
        ax.plot(x, error / 2 * (last / x) ** slope, color="0.3", lw=1, dashes=dashes, label=label)


def _finish(ax: Axes, lines: list[Line2D], xlabel: str) -> Axes:
    # A logarithmic axis needs at least one point.
    if any(np.isfinite(np.asarray(line.get_ydata())).any() for line in ax.lines):
        ax.set(xscale="log", yscale="log")
        show_ticks(ax.xaxis)
        show_ticks(ax.yaxis)
    ax.set(xlabel=xlabel)
    return add_legend(ax, lines)
