"""A scheduler's sampling loop, as a pipeline runs it."""

import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..._samplers.model import ExactModel
from ..._samplers.runner import REFUSALS
from .conventions import Convention
from .libraries import library

_MOST_DISTILLED_STEPS = 50  # A network that is distilled for few steps has no limit to reach.
_FLUX_MAX_SHIFT = 1.15  # What pipelines assume of a config that has none.
# Their own grids are shifted twice, so most pipelines give them an even one to shift.
_GIVEN_SIGMAS = frozenset({"FlowMatchEulerDiscreteScheduler", "FlowMatchLCMScheduler"})
_MOST_IN_A_TREE = 2**12  # A limit on work: so many numbers take about 5 ms a step.


class Crash(Exception):
    """The scheduler's own code raised the exception in `__cause__`."""

    def __init__(self, steps: int, error: Exception):
        super().__init__(f"it raises {error!r}")
        self.steps = steps


@contextlib.contextmanager
def _own_code(steps: int, refusals: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    try:
        yield
    except refusals:
        raise
    except Exception as error:
        raise Crash(steps, error) from error


def prepared(scheduler: Any, convention: Convention, steps: int) -> Any:
    """A copy with the timesteps that a pipeline would give it."""
    own, options = copy.deepcopy(scheduler), {}
    if own.config.get("use_dynamic_shifting"):
        # A pipeline derives μ from the image's size. This is that of `max_image_seq_len`.
        options["mu"] = own.config.get("max_shift") or _FLUX_MAX_SHIFT
    takes = inspect.signature(own.set_timesteps).parameters
    if convention.names & _GIVEN_SIGMAS and takes.keys() & {"sigmas", "kwargs"}:
        options["sigmas"] = np.linspace(1, 1 / steps, steps)
    own.set_timesteps(steps, **options)
    return own


def input_scale(own: Any, convention: Convention) -> float:
    """The factor that takes a table's first state to the marginal that its network knows."""
    if convention.kind != "table" or not hasattr(own, "scale_model_input"):
        return 1.0
    one = library("torch").ones(1, 1, 1, 1)
    return float(copy.deepcopy(own).scale_model_input(one, own.timesteps[0]))


def keeps_unscaled_states(own: Any, convention: Convention) -> bool:
    """Whether a table's states are x₀ + σε, which are scaled on their way to the network."""
    return hasattr(own, "sigmas") and input_scale(own, convention) != 1


class Loop:
    """`sample(model, x, steps)` for a scheduler, which it leaves as it is."""

    def __init__(self, scheduler: Any, convention: Convention, given_steps: list[int]):
        self._scheduler, self._convention = scheduler, convention
        self._most = max([_MOST_DISTILLED_STEPS, *given_steps])
        self._seeds = itertools.count()
        self._torch = library("torch")
        self._lms_coefficients: dict[int, Callable[..., float]] = {}

    def __call__(self, model: ExactModel, x: np.ndarray, steps: int) -> Any:
        convention, torch = self._convention, self._torch
        if convention.distilled and steps > self._most:
            raise ValueError("it is meant for few steps")
        # Some classes draw from torch's global generator, whatever they are given.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(next(self._seeds))
            with _own_code(steps, REFUSALS):
                own = prepared(self._scheduler, convention, steps)
                # Otherwise a first timestep that repeats is taken for the second.
                if hasattr(own, "set_begin_index"):
                    own.set_begin_index(0)
                first = last = 1.0
                if keeps_unscaled_states(own, convention):
                    first, last = (float(np.hypot(1, float(own.sigmas[i]))) for i in (0, -1))
            self._speed_up(own, steps, x.shape)
            images = torch.from_numpy(x * first)[:, :, None, None]
            return self._run(own, model, images, steps)[:, :, 0, 0] / last

    def _speed_up(self, own: Any, steps: int, shape: tuple[int, ...]) -> None:
        """Spare diffusers' own `step` its two slow parts. A subclass's may use them otherwise."""
        if not own.step.__module__.startswith("diffusers."):
            return
        if hasattr(own, "get_lms_coefficient"):  # A quadrature that depends only on the grid.
            cached = functools.cache(own.get_lms_coefficient)
            own.get_lms_coefficient = self._lms_coefficients.setdefault(steps, cached)
        # The tree draws dozens of normals for each one. Small runs keep it, as it can crash.
        small = steps <= self._most and np.prod(shape) <= _MOST_IN_A_TREE
        if getattr(own, "noise_sampler", False) is None and not small:
            own.noise_sampler = _BrownianNoise((*shape, 1, 1))

    def _run(self, own: Any, model: ExactModel, x: Any, steps: int) -> Any:
        takes = inspect.signature(own.step).parameters
        timesteps, old_x0 = list(own.timesteps), None
        for before, t, after in zip(
            [None, *timesteps[:-1]], timesteps, [*timesteps[1:], None], strict=True
        ):
            with _own_code(steps):
                scaled = own.scale_model_input(x, t) if hasattr(own, "scale_model_input") else x
            output = self._convention.network(model, scaled[:, :, 0, 0].numpy(), float(t))
            if self._convention.learns_variance:
                variance = np.full_like(output, self._convention.variance(t, after))
                output = np.concatenate([output, variance], axis=1)
            output = self._torch.from_numpy(output)[:, :, None, None]
            with _own_code(steps):
                if "old_pred_original_sample" in takes:
                    x, old_x0 = own.step(output, old_x0, t, before, x, return_dict=False)
                elif "prev_timestep" in takes:
                    x = own.step(output, t, x, prev_timestep=after).prev_sample
                else:
                    x = own.step(output, t, x, return_dict=False)[0]
            x = x.float()
        return x


class _BrownianNoise:
    """diffusers' tree in law, for a falling σ: intervals overlap only if they start together."""

    def __init__(self, shape: tuple[int, ...]):
        self._shape = shape
        self._start = self._reached = np.inf
        self._increment: Any = 0.0

    def __call__(self, sigma: Any, sigma_next: Any) -> Any:
        start, end = float(sigma), float(sigma_next)
        if start != self._start:
            self._start, self._reached, self._increment = start, start, 0.0
        self._increment += abs(self._reached - end) ** 0.5 * library("torch").randn(self._shape)
        self._reached = end
        return self._increment / abs(start - end) ** 0.5
