"""The process in reverse time, for any score function."""

from ._likelihood import log_prob
from ._reference import exact_flow
from ._solve import flow, sample

__all__ = ["exact_flow", "flow", "log_prob", "sample"]
