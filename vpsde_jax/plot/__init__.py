"""Figures. Each function draws on the Axes that it is given, or on new ones, and returns them."""

# They draw results that exist, and import matplotlib only when called, since it is optional.
#
#     _processes.py  Schedules, paths and moments against time. Start here.
#     _errors.py     The errors of a study, and a sampler's trace.
#     _layout.py     What they share: the figure, the styles of curves, ticks, titles and legends.

from ._errors import convergence, cost, trace
from ._layout import legend, subplots
from ._processes import moments, paths, schedules

__all__ = ["convergence", "cost", "legend", "moments", "paths", "schedules", "subplots", "trace"]
