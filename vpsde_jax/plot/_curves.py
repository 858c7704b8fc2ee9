"""Curves that can be told apart, however many there are and wherever they lie."""

import colorsys
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

# Curves this close, as a share of the Axes' height, are within a line's width of each other.
_TOUCHING = 0.007
# The length of one colour's stripe in a shared line, in line widths.
_STRIPE = 4
# How much larger a marker must be, in points, to show around another.
_NESTING = 3.5
# Turns of this share of a circle never return, and spread most evenly.
_GOLDEN = (5**0.5 - 1) / 2
# For each figure, the label and the subject for which each colour was first used, in that order.
_OWNERS: weakref.WeakKeyDictionary[Any, dict[str, tuple[str, str]]] = weakref.WeakKeyDictionary()


def shared_colours(ax: "Axes", curves: list[tuple[str, str]]) -> list[tuple[str, int]]:
    """For each label and subject, a colour and its rank: the same in every panel of a figure."""
    from matplotlib.colors import to_hex

    owners = _OWNERS.setdefault(ax.get_figure(root=True), {})
    taken, chosen = {to_hex(line.get_color()) for line in ax.lines}, {}
    # A label has the first claim. A subject may come back under another label.
    for part, (index, curve), colour in itertools.product((0, 1), enumerate(curves), owners):
        if index not in chosen and colour not in taken and owners[colour][part] == curve[part]:
            chosen[index] = colour
            taken.add(colour)
    fresh = (colour for colour in unused_colours(ax) if colour not in owners)
    colours = [chosen.get(index) or next(fresh) for index in range(len(curves))]
    for colour, curve in zip(colours, curves, strict=True):
        owners.setdefault(colour, curve)
    return [(colour, list(owners).index(colour)) for colour in colours]


def unused_colours(ax: "Axes") -> Iterator[str]:
    """Those of matplotlib's style and then endless others, less those of the Axes' lines."""
    from matplotlib import colors, rcParams

    styled = rcParams["axes.prop_cycle"].by_key().get("color", [])
    others = (
        colorsys.hsv_to_rgb(n * _GOLDEN % 1, 0.9, 0.35 + 0.5 * (n * 2**0.5 % 1))
        for n in itertools.count(1)
    )
    used = {colors.to_hex(line.get_color()) for line in ax.lines}
    for colour in map(colors.to_hex, itertools.chain(styled, others)):
        if colour not in used:
            used.add(colour)
            yield colour


def tell_apart(ax: "Axes", lines: Sequence["Line2D"]) -> None:
    """Stripe coincident lines with each other's colours, and let their markers take turns."""
    # Reading the limits makes matplotlib fit them to the data, which the transforms need.
    ax.get_xlim(), ax.get_ylim()
    groups: list[list[Line2D]] = []
    for line in lines:
        group = next((group for group in groups if _covers(ax, line, group[0])), None)
        if group is None:
            groups.append([line])
        else:
            group.append(line)
    for group in (group for group in groups if len(group) > 1):
        for rank, line in enumerate(group):
            if rank:
                # Each line's dashes are shorter than those beneath it, so all of them show.
                line.set_linestyle((0, (_STRIPE * (len(group) - rank), _STRIPE * rank)))
            shared = np.any([_touching(ax, line, each) for each in group if each is not line], 0)
            marked = ~shared | (np.arange(len(shared)) % len(group) == rank)
            if np.isfinite(_points(ax, line)[marked]).all(axis=1).any():
                line.set_markevery(np.flatnonzero(marked).tolist())
            else:
                # With too few points to share out, the markers nest.
                line.set_markersize(line.get_markersize() + _NESTING * rank)


def _covers(ax: "Axes", upper: "Line2D", lower: "Line2D") -> bool:
    """Whether a third or more of the upper line's points lie on the lower line."""
    drawn = np.isfinite(_points(ax, upper)).all(axis=1).sum()
    return bool(0 < drawn <= 3 * _touching(ax, upper, lower).sum())


def _touching(ax: "Axes", line: "Line2D", other: "Line2D") -> np.ndarray:
    """For each point of `line`, whether it lies on `other`."""
    points, curve = _points(ax, line), _points(ax, other)
    curve = curve[np.isfinite(curve).all(axis=1)]
    if not len(curve):
        return np.zeros(len(points), bool)
    x, y = curve[curve[:, 0].argsort()].T
    heights = np.interp(points[:, 0], x, y, left=np.nan, right=np.nan)
    return abs(points[:, 1] - heights) < _TOUCHING


def _points(ax: "Axes", line: "Line2D") -> np.ndarray:
    """As shares of the Axes' width and height. They are not finite where nothing is drawn."""
    with np.errstate(invalid="ignore"):
        return (ax.transScale + ax.transLimits).transform(line.get_xydata())
