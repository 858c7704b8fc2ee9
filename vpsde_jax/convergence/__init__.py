"""How fast the errors of a solver or a sampler fall with the number of steps."""

from ._bias import steps_needed
from ._isometry import exact
from ._monte_carlo import sampled
from ._sampler import sampler
from ._study import Study
from ._timing import seconds

__all__ = ["Study", "exact", "sampled", "sampler", "seconds", "steps_needed"]
