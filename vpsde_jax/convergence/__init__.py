"""How fast a solver's errors fall with the number of steps."""

from .bias import steps_needed
from .isometry import exact
from .monte_carlo import sampled
from .study import Study
from .timing import seconds

__all__ = ["Study", "exact", "sampled", "seconds", "steps_needed"]
