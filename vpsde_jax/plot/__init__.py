"""Figures. Each function draws on the Axes that it is given, or on new ones, and returns them."""

from ._layout import legend, subplots
from ._paths import moments, paths
from ._schedules import schedules
from ._studies import convergence, cost
from ._trace import trace

__all__ = ["convergence", "cost", "legend", "moments", "paths", "schedules", "subplots", "trace"]
