"""Whether a simulation, a set of samples, a noising function or a sampler follows the exact law."""

from .forward import moments, samples
from .probe import noising
from .report import Report
from .reverse_time import sampler
from .stand_in import ExactModel
from .traceable import Comparison, compare

__all__ = [
    "Comparison",
    "ExactModel",
    "Report",
    "compare",
    "moments",
    "noising",
    "sampler",
    "samples",
]
