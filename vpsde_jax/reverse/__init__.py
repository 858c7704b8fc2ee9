"""The process in reverse time, for any score function."""

from .reference import exact_flow
from .solve import flow, sample

__all__ = ["exact_flow", "flow", "sample"]
