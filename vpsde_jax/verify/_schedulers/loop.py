"""A scheduler's sampling loop, as a pipeline runs it."""

import copy
import inspect
import itertools
from typing import Any

import numpy as np

from ..._sampler_runs.exact_model import ExactModel
from .conventions import Convention
from .libraries import library

# These suit networks that are distilled for a few steps, so they have no limit to reach.
_DISTILLED = frozenset({"LCMScheduler", "TCDScheduler", "FlowMatchLCMScheduler"})
_MOST_DISTILLED_STEPS = 50
# A pipeline derives this shift from the image's size. Flux has it at 1024 × 1024.
_MU = 1.15


def prepared(scheduler: Any, steps: int) -> Any:
    """A copy that is ready for its first step."""
    own = copy.deepcopy(scheduler)
    options = {"mu": _MU} if own.config.get("use_dynamic_shifting") else {}
    own.set_timesteps(steps, **options)
    return own


def keeps_unscaled_states(scheduler: Any, convention: Convention) -> bool:
    """Whether a table's states are x₀ + σε, which are scaled on their way to the network."""
    return convention.kind == "table" and float(getattr(scheduler, "init_noise_sigma", 1)) != 1


class Loop:
    """`sample(model, x, steps)` for a scheduler, which it leaves as it is."""

    def __init__(self, scheduler: Any, convention: Convention, given_steps: list[int]):
        self._scheduler, self._convention = scheduler, convention
        self._most = max([_MOST_DISTILLED_STEPS, *given_steps])
        self.crashes: dict[int, Exception] = {}
        self._seeds = itertools.count()
        self._torch = library("torch")

    def __call__(self, model: ExactModel, x: np.ndarray, steps: int) -> Any:
        if self._convention.names & _DISTILLED and steps > self._most:
            raise ValueError("it is meant for few steps")
        scheduler, torch = prepared(self._scheduler, steps), self._torch
        first = last = 1.0
        if keeps_unscaled_states(scheduler, self._convention):
            first, last = (float(np.hypot(1, float(scheduler.sigmas[i]))) for i in (0, -1))
        # Some classes draw from torch's global generator, whatever they are given.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(next(self._seeds))
            images = torch.from_numpy(x * first)[:, :, None, None]
            try:
                return self._run(scheduler, model, images)[:, :, 0, 0] / last
            except (IndexError, AssertionError) as error:
                # It took this count, so this is no refusal.
                self.crashes[steps] = error
                return np.full_like(x, np.nan)

    def _run(self, scheduler: Any, model: ExactModel, x: Any) -> Any:
        takes = inspect.signature(scheduler.step).parameters
        timesteps, old_x0 = list(scheduler.timesteps), None
        for before, t, after in zip(
            [None, *timesteps[:-1]], timesteps, [*timesteps[1:], None], strict=True
        ):
            output = self._output(scheduler, model, x, t)
            if "old_pred_original_sample" in takes:
                x, old_x0 = scheduler.step(output, old_x0, t, before, x, return_dict=False)
            elif "prev_timestep" in takes:
                x = scheduler.step(output, t, x, prev_timestep=after).prev_sample
            else:
                x = scheduler.step(output, t, x, return_dict=False)[0]
            x = x.float()
        return x

    def _output(self, scheduler: Any, model: ExactModel, x: Any, t: Any) -> Any:
        scaled = scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x
        answer = self._convention.network(model, scaled[:, :, 0, 0].numpy(), float(t))
        output = self._torch.from_numpy(answer)[:, :, None, None]
        if scheduler.config.get("variance_type") == "learned_range" and hasattr(
            scheduler, "previous_timestep"
        ):
            # -1 picks the posterior's variance, which is the ideal one for a point.
            return self._torch.cat([output, -self._torch.ones_like(output)], dim=1)
        return output
