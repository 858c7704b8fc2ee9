"""The error of starting a sampler from N(0, I), which no number of steps removes."""

import jax
import numpy as np
from jaxtyping import Float

from ..._laws.components import posterior_moments
from ..._laws.mixture import Mixture
from ..._schedules.base import Schedule
from ...reverse._reference import exact_flow

_POINTS = 4096


def start_error(
    schedule: Schedule, mixture: Mixture, t_start: float, t_end: float, stochastic: bool
) -> Float[np.ndarray, "2"]:
    """How far a perfect sampler's mean and std move, in the coordinate where each moves most."""
    random = np.random.default_rng(0)
    # Sharing the noise between the two starts leaves their difference almost free of it.
    noise = random.normal(size=(_POINTS, mixture.means.shape[1]))
    with jax.enable_x64(True):
        data = np.asarray(mixture.sample(jax.random.key(0), _POINTS))
        alpha, sigma = float(schedule.alpha(t_start)), float(schedule.sigma(t_start))

        def outcome(x: np.ndarray) -> Float[np.ndarray, "2 d"]:
            if not stochastic:
                ends = exact_flow(schedule, mixture, x, t_start, t_end)
                return np.stack([ends.mean(axis=0), ends.std(axis=0)])
            # The reverse SDE draws x(t_end) from its posterior, whose moments are exact.
            prior, onward = mixture.noised(schedule, t_end), schedule.map_between(t_end, t_start)
            means, squares = map(np.asarray, posterior_moments(prior.components, onward, x))
            return np.stack(
                [means.mean(axis=0), np.sqrt(squares.mean(axis=0) - means.mean(axis=0) ** 2)]
            )

        true_start = alpha * data + sigma * noise
        return np.abs(outcome(noise) - outcome(true_start)).max(axis=1)
