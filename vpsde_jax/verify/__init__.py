"""Whether a simulation, a set of samples, a noising function or a sampler follows the exact law."""

from ._comparison import Comparison, compare
from ._formulas.verdict import formula, noising
from ._forward import moments, samples
from ._report import Report
from ._samplers.exact_model import ExactModel
from ._samplers.sampler import sampler
from ._schedulers.audit import scheduler

__all__ = [
    "Comparison",
    "ExactModel",
    "Report",
    "compare",
    "formula",
    "moments",
    "noising",
    "sampler",
    "samples",
    "scheduler",
]
