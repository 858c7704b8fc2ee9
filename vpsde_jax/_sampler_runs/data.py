"""The data on which a sampler is run."""

import numpy as np

from .._core.inputs import as_count
from .._core.memory import require_memory
from .._laws.mixture import Mixture


def default_data() -> Mixture:
    """Two modes that clipping to [-1, 1] hardly touches, and that no swap of axes preserves."""
    means = [[-0.3, 0.25, -0.1, -0.2], [0.25, -0.2, 0.3, 0.1]]
    return Mixture([0.4, 0.6], means, [0.19**2 * np.eye(4), 0.21**2 * np.eye(4)])


def as_data(mixture: Mixture | None) -> Mixture:
    if mixture is None:
        return default_data()
    if not isinstance(mixture, Mixture):
        raise ValueError(f"mixture must be a Mixture, not {type(mixture).__name__}.")
    # Its leaves may have been changed, and the host reads them as they are.
    return Mixture(*mixture.components)


def as_paths(paths: int, data: Mixture) -> int:
    """A number of samples whose errors can be measured in the memory that there is."""
    paths = as_count(paths, "paths", 10**9, least=2)
    require_memory((paths, 8, *data.means.shape), np.float64, "Use fewer paths.")
    return paths
