"""The error of starting a sampler from pure noise, which no number of steps removes."""

import jax
import numpy as np
from jaxtyping import Float

from ..._laws.components import posterior_moments
from ..._laws.mixture import Mixture
from ..._sampler_runs.evidence import POINTS
from ..._sampler_runs.host_mixture import HostMixture
from ..._sampler_runs.runner import Runner
from ...reverse._reference import exact_flow


def start_error(
    runner: Runner, mixture: Mixture, start: float, stochastic: bool
) -> Float[np.ndarray, "2"]:
    """How far a perfect sampler's mean and std move, in the coordinate where each moves most."""
    schedule, t_end, random = runner.schedule, runner.t_end, runner.random(2)
    data = HostMixture(mixture).sample(random, POINTS)
    data += np.asarray(mixture.weights) @ np.asarray(mixture.means) - data.mean(axis=0)
    # Sharing the noise between the two starts leaves their difference almost free of it.
    noise = random.normal(size=(POINTS // 2, data.shape[1]))
    noise = np.concatenate([noise, -noise])
    alpha, sigma = runner.clock.alpha(start), runner.clock.sigma(start)

    def outcome(x: np.ndarray) -> Float[np.ndarray, "2 d"]:
        if not stochastic:
            ends = exact_flow(schedule, mixture, x, start, t_end)
            return np.stack([ends.mean(axis=0), ends.std(axis=0)])
        # The reverse SDE draws x(t_end) from its posterior, whose moments are exact.
        with jax.enable_x64(True):
            prior, onward = mixture.noised(schedule, t_end), schedule.map_between(t_end, start)
            means, squares = map(np.asarray, posterior_moments(prior.components, onward, x))
        mean = means.mean(axis=0)
        return np.stack([mean, np.sqrt(squares.mean(axis=0) - mean**2)])

    pure_noise = noise if schedule.preserves_variance else sigma * noise
    return np.abs(outcome(pure_noise) - outcome(alpha * data + sigma * noise)).max(axis=1)
