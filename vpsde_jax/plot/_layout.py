"""What every plot shares: the figure, the styles of its curves, its ticks, title and legend."""

import importlib
import weakref
from collections.abc import Sequence
from textwrap import fill
from typing import Any

lazy from matplotlib import ticker
lazy from matplotlib.axes import Axes
lazy from matplotlib.axis import Axis
lazy from matplotlib.font_manager import FontProperties
lazy from matplotlib.legend import Legend
lazy from matplotlib.lines import Line2D

from .._core.inputs import as_count

_WIDTH, _HEIGHT = 5.4, 4.8  # One panel with its legend, in inches.
_MOST_PANELS = 100  # A limit on work.
_TITLE_CHARACTERS = 62  # As many as fit across a panel.
_LEAST_TICKS = 3  # Two would not show that an axis is logarithmic.
# The room between the Axes and the legend, for x ticks and a label, in lines of small text.
_GAP = 4.3
# The most of the Axes' height that goes to a legend, and to the legend and the gap together.
_LEGEND_SHARE, _MOST_TAKEN = 0.55, 0.75
# A label may be a file's name, in which $ must not start a formula.
_AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}

# Each has shorter dashes than the one before and is drawn above it, so coincident curves all show.
_LINE_STYLES = ("solid", (0, (6, 2)), (0, (4, 4)), (0, (2, 6)))
_MARKERS = "os^vD<>pPX*h"
# The names of the curves on each Axes, and for each figure, the style that a name was given.
_NAMES: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
_STYLES: weakref.WeakKeyDictionary[Any, dict[Any, int]] = weakref.WeakKeyDictionary()


def subplots(columns: int = 1) -> list[Axes]:
    """A row of Axes on a new figure, with room below each for its legend.

    Args:
        columns: The number of Axes.

    Returns:
        The Axes, from left to right. Save them with `axes[0].figure.savefig(path)`.
    """
    columns = as_count(columns, "columns", _MOST_PANELS)
    try:
        pyplot = importlib.import_module("matplotlib.pyplot")
    except ImportError as error:
        raise ImportError(
            'Plots need matplotlib. Run `pip install matplotlib`, or `pip install ".[plot]"` in a '
            "checkout."
        ) from error
    size = (_WIDTH * columns, _HEIGHT)
    _, axes = pyplot.subplots(1, columns, figsize=size, layout="constrained", squeeze=False)
    return list(axes[0])


def style_of(ax: Axes, name: str) -> dict[str, Any]:
    """The next colour, line and marker of the cycle, or those that `name` has in another panel."""
    names, styles = _NAMES.setdefault(ax, []), _STYLES.setdefault(ax.get_figure(root=True), {})
    names.append(name)
    # A name that comes again on the same Axes is another curve.
    number = styles.setdefault((name, names.count(name)), len(styles))
    line = number % len(_LINE_STYLES)
    return {
        "color": f"C{number}",
        "linestyle": _LINE_STYLES[line],
        "zorder": 2 + line / len(_LINE_STYLES),  # matplotlib draws lines at 2, and text at 3.
        "marker": _MARKERS[number % len(_MARKERS)],
        "fillstyle": "none",
    }


def show_ticks(axis: Axis) -> None:
    """Give a logarithmic axis at least three labelled ticks, even within one power of ten."""
    low, high = sorted(axis.get_view_interval())

    def has_enough() -> bool:
        return sum(low <= tick <= high for tick in axis.get_majorticklocs()) >= _LEAST_TICKS

    axis.set_minor_formatter(ticker.NullFormatter())
    if has_enough():
        return
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    if low > 0:
        # Over more than two powers of ten, three labels in each would touch.
        axis.set_major_locator(ticker.LogLocator(subs=(1, 3) if high > 100 * low else (1, 2, 5)))
    # Within a factor of 10, a logarithmic axis is near enough to linear for evenly spaced ticks.
    if not has_enough() or high < 10 * low:
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5], integer=True, min_n_ticks=3))
        axis.set_minor_locator(ticker.NullLocator())


def add_title(ax: Axes, title: str) -> None:
    """Below any other title that the Axes have."""
    if (wrapped := fill(title, _TITLE_CHARACTERS)) not in ax.get_title():
        ax.set_title(f"{ax.get_title()}\n{wrapped}".strip(), fontsize="medium", **_AS_TYPED)


def legend(ax: Axes) -> Axes:
    """Put the legend below the Axes, where it covers no data. Labels show as typed.

    The other functions do this themselves. Call it after you add a curve of your own.

    Args:
        ax: Axes that hold labelled curves.

    Returns:
        The same Axes.
    """
    return add_legend(ax, [])


def add_legend(ax: Axes, lines: Sequence[Line2D]) -> Axes:
    """As `legend`. It lists `lines` even if matplotlib would hide them, for a leading _."""
    earlier = ax.get_legend()
    listed = set() if earlier is None else {text.get_text() for text in earlier.get_texts()}
    usual = ax.get_legend_handles_labels()[0]
    wanted = [*usual, *lines, *(line for line in ax.lines if line.get_label() in listed)]
    # In the order of drawing. Bars and error bars are groups of artists, and come last.
    handles = [artist for artist in (*ax.get_children(), *ax.containers) if artist in wanted]
    if not handles:
        return ax

    labels = [str(handle.get_label()) for handle in handles]

    def draw(columns: int, scale: float = 1.0) -> Legend:
        box = ax.legend(
            handles,
            labels,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            borderaxespad=_GAP / scale,
            borderpad=0,
            frameon=False,
            fontsize=scale * FontProperties(size="small").get_size_in_points(),
            ncols=columns,
        )
        for text in box.get_texts():
            text.set(**_AS_TYPED)
        return box

    def scale_to_fit(columns: int) -> float:
        size = draw(columns).get_window_extent()
        return min(1, ax.bbox.width / size.width, _LEGEND_SHARE * ax.bbox.height / size.height)

    # The most columns that fit or, if none do, those for which the text must shrink least.
    columns = max((3, 2, 1), key=scale_to_fit)
    _make_room(ax, draw(columns, scale_to_fit(columns)))
    return ax


def _make_room(ax: Axes, box: Legend) -> None:
    """A layout engine does this itself. Without one, the legend takes its room from the Axes."""
    figure: Any = ax.get_figure(root=True)
    if figure.get_layout_engine() is None and (cell := ax.get_subplotspec()) is not None:
        room = cell.get_position(figure)
        taken = (ax.bbox.y0 - box.get_window_extent().y0) / ax.figure.bbox.height
        taken = min(taken, _MOST_TAKEN * room.height)
        ax.set_position((room.x0, room.y0 + taken, room.width, room.height - taken))
        # set_position opts out of a later tight_layout.
        ax.set_in_layout(True)
