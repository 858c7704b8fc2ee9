"""Whether a simulation, a set of samples, a formula, a loss or a sampler follows the exact law.

Each verdict compares someone's numbers with a law that is known exactly, and returns a `Report`.
Samples are random, so their tests have a stated rate of false alarms. Formulas and samplers are
linear, so their coefficients are read off and compared to rounding.
"""

# Start at _samples.py. The files' jobs:
#
# _report.py      the `Report` that every verdict returns.
# _samples.py     `samples`: anyone's samples of the forward process.
# _moments.py     `moments`: this package's own simulation, and its scheme's bias.
# _statistics/    the tests behind those two.
# _comparison.py  `compare`: moments and z-scores under jit, with no verdict.
# _formulas/      `noising` and `formula`: functions such as `add_noise`.
# _losses/        `loss`: a whole training step.
# _sampler.py     `sampler`: a reverse sampler.
# _schedulers/    `scheduler`: a scheduler of diffusers.

# Most verdicts need no diffrax, which is slow to load.
lazy from ._comparison import Comparison, compare
lazy from ._formulas.verdict import formula, noising
lazy from ._losses.verdict import loss
lazy from ._moments import moments
lazy from ._report import Report
lazy from ._sampler import ExactModel, sampler
lazy from ._samples import samples
lazy from ._schedulers.audit import scheduler

__all__ = [
    "Comparison",
    "ExactModel",
    "Report",
    "compare",
    "formula",
    "loss",
    "moments",
    "noising",
    "sampler",
    "samples",
    "scheduler",
]
