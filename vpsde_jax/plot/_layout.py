"""What surrounds the data: the figure, its title, its ticks and its legend."""

import importlib
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._core.inputs import as_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.legend import Legend
    from matplotlib.lines import Line2D
    from matplotlib.text import Text

# On a linear axis, a curve this many times higher than the rest would flatten them.
TOWERING = 20
# One panel without its legend, in inches.
_WIDTH, _HEIGHT = 4.8, 3.7
# The inches beside a panel that its y ticks and label take.
_MARGIN = 0.9
# The room between the Axes and the legend, for x ticks and a label, in lines of the legend's text.
_GAP = 4.3
_MOST_COLUMNS = 3
# A figure that the caller made keeps its size, and these grow to hold their legends.
_OWN_FIGURES: weakref.WeakSet[Any] = weakref.WeakSet()


def subplots(columns: int = 1) -> list["Axes"]:
    """A row of Axes on a new figure, which grows to hold the legends drawn on it.

    Args:
        columns: The number of Axes.

    Returns:
        The Axes, from left to right. Save them with `axes[0].figure.savefig(path)`.
    """
    columns = as_count(columns, "columns", 100)
    try:
        pyplot = importlib.import_module("matplotlib.pyplot")
    except ImportError as error:
        raise ImportError(
            'Plots need matplotlib. Run `pip install matplotlib`, or `pip install ".[plot]"` in a '
            "checkout."
        ) from error
    figure, axes = pyplot.subplots(
        1, columns, figsize=(_WIDTH * columns, _HEIGHT), layout="constrained", squeeze=False
    )
    _OWN_FIGURES.add(figure)
    return list(axes[0])


def legend(ax: "Axes") -> "Axes":
    """Put the legend below the Axes, where it covers no data. Labels show as typed.

    The other functions do this themselves. Call it after you add a curve of your own.

    Args:
        ax: Axes that hold labelled curves.

    Returns:
        The same Axes.
    """
    return add_legend(ax, [])


def add_legend(ax: "Axes", lines: Sequence["Line2D"]) -> "Axes":
    """As `legend`. It lists `lines` even if matplotlib would hide them, for a leading _."""
    earlier = ax.get_legend()
    listed = set() if earlier is None else {text.get_text() for text in earlier.get_texts()}
    usual = ax.get_legend_handles_labels()[0]
    wanted = [*usual, *lines, *(line for line in ax.lines if line.get_label() in listed)]
    # In the order of drawing. Bars and error bars are groups of artists, and come last.
    handles = [artist for artist in (*ax.get_children(), *ax.containers) if artist in wanted]
    if not handles:
        return ax
    for columns in range(min(len(handles), _MOST_COLUMNS), 0, -1):
        box = ax.legend(
            handles,
            [str(handle.get_label()) for handle in handles],
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            borderaxespad=_GAP,
            borderpad=0,
            columnspacing=1.2,
            frameon=False,
            fontsize="small",
            ncols=columns,
        )
        for text in box.get_texts():
            _keep_as_typed(text)
        if box.get_window_extent().width <= ax.bbox.width:
            break
    _make_room(ax, box)
    return ax


def add_title(ax: "Axes", title: str) -> None:
    """Below any other title that the Axes have."""
    if title not in ax.get_title():
        _keep_as_typed(ax.set_title(f"{ax.get_title()}\n{title}".strip(), fontsize="medium"))


def show_ticks(axis: "Axis") -> None:
    """Give a logarithmic axis at least three labelled ticks, even within one power of ten."""
    from matplotlib import ticker

    low, high = sorted(axis.get_view_interval())

    def has_enough() -> bool:
        return sum(low <= tick <= high for tick in axis.get_majorticklocs()) >= 3

    axis.set_minor_formatter(ticker.NullFormatter())
    if has_enough():
        return
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    if low > 0:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 3) if high > 150 * low else (1, 2, 5)))
    # Within a factor of 10, a logarithmic axis is near enough to linear for evenly spaced ticks.
    if not has_enough() or high < 10 * low:
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5], integer=True, min_n_ticks=3))
        axis.set_minor_locator(ticker.NullLocator())


def _keep_as_typed(text: "Text") -> None:
    """A label may be a file's name, in which $ must not start a formula."""
    text.set(parse_math=False, usetex=False)


def _make_room(ax: "Axes", box: "Legend") -> None:
    figure: Any = ax.get_figure(root=True)
    size, cell = box.get_window_extent(), ax.get_subplotspec()
    if figure in _OWN_FIGURES:
        widest = max(size.width, ax.title.get_window_extent().width) / figure.dpi
        figure.set_size_inches(
            max(figure.get_figwidth(), len(figure.axes) * (widest + _MARGIN)),
            max(figure.get_figheight(), _HEIGHT + size.height / figure.dpi),
        )
    elif figure.get_layout_engine() is None and cell is not None:
        # Nothing will move the neighbours, so the legend takes its room from these Axes.
        room = cell.get_position(figure)
        taken = min((ax.bbox.y0 - size.y0) / ax.figure.bbox.height, 0.75 * room.height)
        ax.set_position((room.x0, room.y0 + taken, room.width, room.height - taken))
        # set_position opts out of a later tight_layout.
        ax.set_in_layout(True)
