"""A diffusers scheduler as a sampler: the pipeline around it, and the network that it expects.

A timestep means one of three things, by the scheduler's `kind`:

    "table"  An index into the table of betas. The network predicts the noise, x₀ or v.
    "flow"   The flow's time, multiplied by `num_train_timesteps`. It predicts the velocity.
    "edm"    A code for σ, usually ¼ log σ. Its input and output are preconditioned.

torch and diffusers are optional, so they are imported only when an audit runs.
"""

import contextlib
import copy
import functools
import importlib
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..._samplers.model import ExactModel
from ..._samplers.runner import REFUSALS
from ..._schedules.diffusers_classes import CLASSES
from ..._schedules.diffusers_config import (
    find_config,
    from_diffusers,
    has_sigma_ladder,
    read_config,
)
from ..._schedules.discrete import Discrete
from ..._schedules.processes import EDM, RectifiedFlow

_NO_PLAIN_LOOP = {
    "CMStochasticIterativeScheduler": "its network is a consistency function with its own scaling",
    "ConsistencyDecoderScheduler": "it takes two fixed steps of a consistency decoder",
    "FlowMapEulerDiscreteScheduler": "its network predicts a mean velocity between two times",
    "HeliosDMDScheduler": "it samples in stages, each at a resolution of its own",
    "HeliosScheduler": "it samples in stages, each at a resolution of its own",
    "KarrasVeScheduler": "its pipeline holds part of each step",
    "PiflowScheduler": "its network predicts a policy, not one velocity",
    "RePaintScheduler": "it inpaints, and needs an image and a mask",
    "ScoreSdeVeScheduler": "its pipeline holds part of each step",
    "ScoreSdeVpScheduler": "its pipeline holds part of each step",
}
_INVERSES = {"DDIMInverseScheduler", "DPMSolverMultistepInverseScheduler"}
# Their networks are distilled for a few steps, so they have no limit to reach.
_DISTILLED = {"LCMScheduler", "TCDScheduler", "FlowMatchLCMScheduler"}
# Their own grids are shifted twice, so most pipelines give them an even one to shift.
_GIVEN_SIGMAS = {"FlowMatchEulerDiscreteScheduler", "FlowMatchLCMScheduler"}
# diffusers' prediction types, and the methods of ExactModel that give them.
_PREDICTIONS = {"epsilon": "noise", "sample": "x0", "v_prediction": "velocity"}

_USUAL_STEPS = 50  # The most that people usually take, and that `verify.sampler` does by default.
_FLUX_MAX_SHIFT = 1.15  # What pipelines assume of a config that has none.
_MOST_IN_A_TREE = 2**12  # A limit on work: so many numbers take about 5 ms a step.


class Crash(Exception):
    """The scheduler's own code raised the exception in `__cause__`."""

    def __init__(self, steps: int, error: Exception):
        super().__init__(f"it raises {error!r}")
        self.steps = steps


class Pipeline:
    """`sample(model, x, steps)` for a scheduler. It works on copies, and leaves the original.

    `counts` are the step counts that the caller asked for.
    """

    def __init__(self, scheduler: Any, counts: list[int]):
        if not hasattr(scheduler, "set_timesteps") or isinstance(scheduler, type):
            raise ValueError(
                f"Expected a diffusers scheduler object, such as pipeline.scheduler, not "
                f"{scheduler!r:.60}. For a config file or a model's folder, run `vpsde audit`."
            )
        self.scheduler, self.torch = scheduler, library("torch")
        self._classes = {base.__name__ for base in type(scheduler).__mro__}
        for name in self._classes & _NO_PLAIN_LOOP.keys():
            raise ValueError(
                f"{name} has no sampling loop that can be audited alone: {_NO_PLAIN_LOOP[name]}. "
                "Write its loop as a function, and pass that to verify.sampler."
            )
        self.prediction = scheduler.config.get("prediction_type", "epsilon")
        self.kind, self.schedule = _process(scheduler, self.prediction)
        self.fields = self._fields_read()
        self.inverts = bool(self._classes & _INVERSES)
        learned = self.fields.get("variance_type") in ("learned", "learned_range")
        self.learns_variance = learned and self.kind == "table"
        self._usual_steps = max([_USUAL_STEPS, *counts])
        self._seeds = itertools.count()
        self._lms_coefficients: dict[int, Callable[..., float]] = {}

    def _fields_read(self) -> dict[str, Any]:
        """diffusers keeps every field in the config, but gives a class only those that it takes."""
        config, classes = self.scheduler.config, list(type(self.scheduler).__mro__)
        if "LTXEulerAncestralRFScheduler" in self._classes:  # It has this class make its grid.
            classes.append(library("diffusers").FlowMatchEulerDiscreteScheduler)
        read = {name for kind in classes for name in inspect.signature(kind).parameters}
        if has_sigma_ladder(config):  # Such a grid looks its ends up in the config.
            read |= {"sigma_min", "sigma_max"}
        return {name: value for name, value in config.items() if name in read}

    # What timesteps mean, and what a perfect network returns.

    def _time(self, timestep: Any) -> Any:
        """What the exact model takes for a timestep: an index, a time or σ."""
        if self.kind == "table":
            return timestep
        if self.kind == "flow":
            return timestep / self.fields.get("num_train_timesteps", 1000)
        if "CosineDPMSolverMultistepScheduler" in self._classes:
            return np.tan(timestep * np.pi / 2)
        return np.exp(4 * timestep)

    def alpha_and_sigma(self, timestep: Any) -> tuple[Any, Any]:
        """Those of the marginal that a timestep names. A table's index -1 is the clean data."""
        t = self._time(timestep)
        if self.kind == "table":
            table = np.append(1.0, self.schedule.alphas_cumprod)
            alpha_bar = np.interp(t + 1, np.arange(len(table)), table)
            return np.sqrt(alpha_bar), np.sqrt(1 - alpha_bar)
        return (np.ones_like(t) if isinstance(self.schedule, EDM) else 1 - t), t

    def _network(self, model: ExactModel, scaled: np.ndarray, timestep: float) -> np.ndarray:
        t = float(self._time(timestep))
        if self.kind == "flow":
            return model.velocity(scaled, t)
        if self.kind == "table":
            return getattr(model, _PREDICTIONS[self.prediction])(scaled, t)
        # Karras, Aittala, Aila and Laine (2022) denoise by c_skip·x + c_out·network(c_in·x), where
        # c_in = 1/size, c_skip = (σ_data/size)² and c_out = σ·σ_data/size. Solve for the network.
        sigma_data = self.fields.get("sigma_data", 1.0)
        size = np.hypot(t, sigma_data)
        x = scaled.astype(np.float64) * size
        output = (model.denoise(x, t) - (sigma_data / size) ** 2 * x) * size
        sign = -1 if self.prediction == "v_prediction" else 1
        return (sign * output / (t * sigma_data)).astype(scaled.dtype)

    def _variance(self, timestep: Any, next_timestep: Any) -> float:
        """A network's output for the posterior's variance β̃, which is the ideal one on a point."""
        if self.fields["variance_type"] == "learned_range":
            return -1.0  # The range from β̃ to β is coded as -1 to 1.
        ends = np.array([float(timestep), -1 if next_timestep is None else float(next_timestep)])
        alpha, sigma = self.alpha_and_sigma(ends)
        # From a state with no signal, a step keeps nothing.
        kept = alpha[0] / alpha[1] if alpha[0] else 0
        return (sigma[1] / sigma[0]) ** 2 * (1 - kept**2)

    # How a scheduler is driven.

    def prepared(self, steps: int) -> Any:
        """A copy of the scheduler, with the timesteps that a pipeline would give it."""
        own, options = copy.deepcopy(self.scheduler), {}
        if own.config.get("use_dynamic_shifting"):
            # A pipeline derives μ from the image's size. This is that of `max_image_seq_len`.
            options["mu"] = own.config.get("max_shift") or _FLUX_MAX_SHIFT
        takes = inspect.signature(own.set_timesteps).parameters
        if self._classes & _GIVEN_SIGMAS and takes.keys() & {"sigmas", "kwargs"}:
            options["sigmas"] = np.linspace(1, 1 / steps, steps)
        own.set_timesteps(steps, **options)
        return own

    def input_scale(self, own: Any) -> float:
        """The factor that takes a table's first state to the marginal that its network knows."""
        if self.kind != "table" or not hasattr(own, "scale_model_input"):
            return 1.0
        one = self.torch.ones(1, 1, 1, 1)
        return float(copy.deepcopy(own).scale_model_input(one, own.timesteps[0]))

    def keeps_unscaled_states(self, own: Any) -> bool:
        """Whether a table's states are x₀ + σε, which are scaled on their way to the network."""
        return hasattr(own, "sigmas") and self.input_scale(own) != 1

    def __call__(self, model: ExactModel, x: np.ndarray, steps: int) -> Any:
        distilled = self._classes & _DISTILLED or self.fields.get("stochastic_sampling")
        if distilled and steps > self._usual_steps:
            raise ValueError("it is meant for few steps")
        # Some classes draw from torch's global generator, whatever they are given.
        with self.torch.random.fork_rng(devices=[]), self.torch.no_grad():
            self.torch.default_generator.manual_seed(next(self._seeds))
            with _own_code(steps, REFUSALS):
                own = self.prepared(steps)
                # Otherwise a first timestep that repeats is taken for the second.
                if hasattr(own, "set_begin_index"):
                    own.set_begin_index(0)
                first = last = 1.0  # The scheduler's state over the process's, at both ends.
                if self.keeps_unscaled_states(own):
                    first, last = (float(np.hypot(1, float(own.sigmas[i]))) for i in (0, -1))
            self._speed_up(own, steps, x.shape)
            # Each coordinate is a channel of an image with one pixel.
            images = self.torch.from_numpy(x * first)[:, :, None, None]
            return self._loop(own, model, images, steps)[:, :, 0, 0] / last

    def _loop(self, own: Any, model: ExactModel, x: Any, steps: int) -> Any:
        takes, old_x0 = inspect.signature(own.step).parameters, None
        padded = [None, *own.timesteps, None]
        for before, t, after in zip(padded, own.timesteps, padded[2:], strict=False):
            with _own_code(steps):
                scaled = own.scale_model_input(x, t) if hasattr(own, "scale_model_input") else x
            output = self._network(model, scaled[:, :, 0, 0].numpy(), float(t))
            if self.learns_variance:
                output = np.hstack([output, np.full_like(output, self._variance(t, after))])
            output = self.torch.from_numpy(output)[:, :, None, None]
            with _own_code(steps):
                if "old_pred_original_sample" in takes:  # CogVideoXDPM
                    x, old_x0 = own.step(output, old_x0, t, before, x, return_dict=False)
                elif "prev_timestep" in takes:  # UnCLIP
                    x = own.step(output, t, x, prev_timestep=after).prev_sample
                else:
                    x = own.step(output, t, x, return_dict=False)[0]
            x = x.float()
        return x

    def _speed_up(self, own: Any, steps: int, shape: tuple[int, ...]) -> None:
        """Replace the two slow parts of diffusers' `step`. A subclass's may use them otherwise."""
        if not own.step.__module__.startswith("diffusers."):
            return
        if hasattr(own, "get_lms_coefficient"):  # A quadrature that depends only on the grid.
            cached = functools.cache(own.get_lms_coefficient)
            own.get_lms_coefficient = self._lms_coefficients.setdefault(steps, cached)
        # The Brownian tree draws dozens of normals for each one that it returns. Small runs keep
        # it, because it can crash, and the audit must see that.
        small = steps <= self._usual_steps and np.prod(shape) <= _MOST_IN_A_TREE
        if getattr(own, "noise_sampler", False) is None and not small:
            own.noise_sampler = _BrownianNoise((*shape, 1, 1))


def _process(scheduler: Any, prediction: str) -> tuple[Literal["table", "flow", "edm"], Any]:
    """The kind of a scheduler's timesteps, and its schedule. A subclass is held to its base's."""
    config, lineage = scheduler.config, [base.__name__ for base in type(scheduler).__mro__]
    name = next((name for name in lineage if name in CLASSES), lineage[0])
    schedule = from_diffusers({**config, "_class_name": name})
    if isinstance(schedule, Discrete) and hasattr(scheduler, "alphas_cumprod"):
        schedule = from_diffusers(scheduler)  # It refuses a table that is not the config's.
    if config.get("timestep_type") == "continuous" and prediction == "v_prediction":
        return "edm", EDM(config.get("sigma_max") or float(scheduler.sigmas.max()))
    if hasattr(scheduler, "precondition_inputs"):
        return "edm", schedule
    if isinstance(schedule, RectifiedFlow | EDM):
        return "flow", schedule
    if isinstance(schedule, Discrete) and prediction in _PREDICTIONS:
        return "table", schedule
    raise ValueError(
        f"There is no ideal network for prediction_type {prediction!r} on {schedule}. "
        f"Use one of {', '.join(_PREDICTIONS)}, with a table of betas."
    )


@contextlib.contextmanager
def _own_code(steps: int, refusals: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Mark an exception as the scheduler's fault, unless it is a refusal of the step count."""
    try:
        yield
    except refusals:
        raise
    except Exception as error:
        raise Crash(steps, error) from error


class _BrownianNoise:
    """Brownian increments of unit variance, with the law of diffusers' tree.

    As σ falls, two of a sampler's intervals overlap only if they start together. So an interval
    either extends the last one, or is independent of all before it.
    """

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


def load_scheduler(source: Path) -> Any:
    """The scheduler of a config file or a model's folder. Only diffusers' own classes are built."""
    from_diffusers(source)  # It says what is wrong with a bad config, and needs no torch.
    config = read_config(find_config(source))
    if (name := config.get("_class_name")) is None:
        raise ValueError(
            f"{source} has no _class_name, so it does not say which sampler to audit. Add one, "
            'such as "DDIMScheduler".'
        )
    with quiet_diffusers() as diffusers:
        kind = getattr(diffusers, str(name).removeprefix("Flax"), None)
        if kind is None:
            raise ValueError(f"diffusers {diffusers.__version__} has no {name}. Upgrade it.")
        try:
            return kind.from_config(dict(config))
        except (NotImplementedError, TypeError) as error:
            raise ValueError(f"diffusers cannot build a {name} from {source}: {error}") from error


@contextlib.contextmanager
def quiet_diffusers() -> Iterator[Any]:
    """diffusers, with no warnings and with torch on one thread.

    An audit runs a scheduler dozens of times, and each run would repeat its warnings. On arrays
    this small torch's threads gain nothing, and on a busy machine they wait for each other.
    """
    with warnings.catch_warnings(action="ignore"):
        torch, diffusers = library("torch"), library("diffusers")
        threads, verbosity = torch.get_num_threads(), diffusers.utils.logging.get_verbosity()
        torch.set_num_threads(1)
        diffusers.utils.logging.set_verbosity_error()
        try:
            yield diffusers
        finally:
            torch.set_num_threads(threads)
            diffusers.utils.logging.set_verbosity(verbosity)


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"An audit runs the scheduler's own code, which needs {name}. Run `pip install "
            '"vpsde-jax[audit]"`, or `pip install ".[audit]"` in a checkout.'
        ) from error
