"""Figures. Each function draws on the Axes that it is given, or on new ones, and returns them."""

# They draw results that exist, and import matplotlib only when called, since it is optional.
#
#     _processes.py  Schedules, paths and moments against time. Start here.
#     _errors.py     The errors of a study, a sampler's trace, and what a loss weighs.
#     _layout.py     What they share: the figure, the styles of curves, ticks, titles and legends.

from ._errors import convergence, cost, loss, trace
from ._layout import legend, subplots
from ._processes import moments, paths, schedules

__all__ = [
    "convergence",
    "cost",
    "legend",
    "loss",
    "moments",
    "paths",
    "schedules",
    "subplots",
    "trace",
]
