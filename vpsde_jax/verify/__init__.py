"""Whether a simulation, a set of samples, a noising function or a sampler follows the exact law."""

from .add_noise import noising
from .forward import moments, samples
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
