"""`from_diffusers`: the schedule of a diffusers config, with neither torch nor diffusers.

A path or a scheduler object is first turned into a config. The config's class and a few of its
fields choose a row of `CLASSES`, and the row and the config then give a table or a closed form.
A config is refused wherever reading it would be a guess.
"""

import contextlib
import json
import os
import re
import reprlib
import sys
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .._core.files import naming_other_formats
from .._core.inputs import from_torch
from . import diffusers_classes as classes
from .base import Schedule
from .diffusers_classes import ALPHA_BAR_CURVES, BETA_RAMPS, ProcessClass, Table, TableClass
from .discrete import MAX_ENTRIES, Discrete

Config = Mapping[str, Any]

MAX_FILE_BYTES = 64 * 2**20  # Room for MAX_ENTRIES trained betas at full precision, one to a line.
# The absolute error in a scheduler's own ᾱ, since its rescaling subtracts roots in float32.
_TABLE_ROUNDING = 1e-5

_RAMP_FIELDS = ("beta_schedule", "num_train_timesteps", "beta_start", "beta_end")
# Every field that can change the result.
_FIELDS = {
    *(name for row in classes.CLASSES.values() for name in getattr(row, "defaults", ())),
    *("_class_name", "prediction_type", "timestep_type", "stages"),
    *("use_flow_sigmas", "invert_sigmas"),
}
_USE_OWN_TABLE = "give its table to Discrete.from_alphas_cumprod"


# The class depends on the config. With Any, a type checker allows a table's attributes unasked.
def from_diffusers(source: object) -> Discrete | Any:
    """The process of a diffusers scheduler. It needs neither torch nor diffusers.

    Args:
        source: The path of a `scheduler_config.json`, of its folder or of a model's folder; a
            config as a dict; or a scheduler object.

    Returns:
        A `Discrete` that holds diffusers' table of ᾱ in float64. For a scheduler with no table, it
        is a closed form, such as `RectifiedFlow` or `EDM`.

    Raises:
        ValueError: If the config is broken, or its class or process is unknown.
        FileNotFoundError: If there is no config at the path.
    """
    if isinstance(source, str | os.PathLike):
        path = find_config(Path(source).expanduser())
        with naming_other_formats(path), _naming_the_file(path):
            config = read_config(path)
        with _naming_the_file(path):
            return _from_config(config)
    if isinstance(source, Mapping):
        return _from_config(source)
    if isinstance(getattr(source, "config", None), Mapping):
        return _from_scheduler(source)
    raise TypeError(
        f"from_diffusers takes a path, a config dict or a scheduler object, not "
        f"{type(source).__name__}. For an array of betas, use Discrete(betas)."
    )


def _from_scheduler(scheduler: Any) -> Schedule:
    own_name, own_table = type(scheduler).__name__, getattr(scheduler, "alphas_cumprod", None)
    # A subclass can do anything, so it counts as its base only if there is a table to check.
    lineage = (type(scheduler),) if own_table is None else type(scheduler).__mro__
    name = next((base.__name__ for base in lineage if base.__name__ in classes.CLASSES), own_name)
    # The config's own `_class_name` may be absent, or left over from another class.
    schedule = _from_config({**scheduler.config, "_class_name": name})
    if not isinstance(schedule, Discrete):
        if name != own_name:
            raise ValueError(
                f"{own_name} is a subclass of {name}, with no table to check it by. "
                f"If it keeps the process of its config, use {schedule}."
            )
    elif own_table is not None and not _agree_in_float32(own_table, schedule.alphas_cumprod):
        raise ValueError(
            f"This {own_name}'s alphas_cumprod is not the table that its config "
            "describes: a subclass, a cast or later code has changed one of them. "
            f"To use the scheduler as it is now, {_USE_OWN_TABLE}."
        )
    return schedule


def _agree_in_float32(own_table: Any, expected: Table) -> bool:
    own = np.asarray(from_torch(own_table), dtype=np.float64)
    # Each factor of the running product adds at most one rounding error.
    rounding = len(expected) * float(np.finfo(np.float32).eps)
    return own.shape == expected.shape and np.allclose(own, expected, rounding, _TABLE_ROUNDING)


def _from_config(config: Config) -> Schedule:
    _refuse_misspelt_fields(config)
    name = config.get("_class_name")
    row = None if name is None else _class_named(name)
    if not isinstance(row, ProcessClass):
        # These fields describe the model, so they count even in a class that does not read them.
        if _flag(config, "use_flow_sigmas") or config.get("prediction_type") == "flow_prediction":
            row = classes.FLOW_MATCHING
        elif config.get("timestep_type") == "continuous" and config.get("sigma_max") is not None:
            row = classes.EDM_CLASS
        else:
            return _build_table(config, row or _class_from_fields(config), name or "diffusers")
    return _build_process(config, row)


def _refuse_misspelt_fields(config: Config) -> None:
    def letters(key: object) -> str:
        return re.sub(r"[\W_]", "", str(key)).lower()

    field_with_letters = {letters(field): field for field in _FIELDS}
    for key in config:
        field = field_with_letters.get(letters(key), key)
        if key != field:
            raise ValueError(
                f"The key {key!r} looks like the field {field!r}, but diffusers would ignore it. "
                f"Rename it to {field!r}, or delete it."
            )


def _class_named(name: object) -> TableClass | ProcessClass:
    if not isinstance(name, str):
        raise _bad_field("_class_name", name, "a class's name, such as 'DDPMScheduler'")
    row = classes.CLASSES.get(name.removeprefix("Flax"))
    if isinstance(row, str):
        raise ValueError(f"{name} means {row}")
    if row is not None:
        return row
    if name.endswith("Pipeline"):
        raise ValueError(
            f"{name} is a pipeline, as in model_index.json, not a scheduler. "
            "Pass the model's folder, its scheduler/scheduler_config.json or pipeline.scheduler."
        )
    hint = " Its name suggests flow matching: RectifiedFlow()." if "flow" in name.lower() else ""
    raise ValueError(
        f"{name!r} is not a scheduler class of diffusers 0.44, so its process is unknown.{hint} "
        f"Pass a scheduler_config.json or, for a custom variance-preserving class, "
        f"{_USE_OWN_TABLE}."
    )


def _class_from_fields(config: Config) -> TableClass:
    """Stand in for a missing `_class_name`, where every class would give the same table."""
    needed: tuple[str, ...] = _RAMP_FIELDS
    if config.get("trained_betas") is not None:
        needed = ("trained_betas",)
    elif config.get("beta_schedule") in tuple(ALPHA_BAR_CURVES):
        needed = ("beta_schedule", "num_train_timesteps")

    if missing := [field for field in needed if field not in config]:
        raise ValueError(
            f"This is not a scheduler config: it has no _class_name, and no {', '.join(missing)}. "
            "Pass the model's scheduler_config.json, or add what is missing."
        )
    if _flag(config, "rescale_betas_zero_snr") or config.get("snr_shift_scale", 1) != 1:
        raise ValueError(
            "The config has no _class_name, and classes differ on rescale_betas_zero_snr and "
            "snr_shift_scale. Add _class_name, or pass the scheduler object, not its config."
        )
    return TableClass(dict.fromkeys(needed), (*BETA_RAMPS, *ALPHA_BAR_CURVES))


def has_sigma_ladder(config: Config) -> bool:
    """Whether the grid runs from `sigma_max` to `sigma_min`, if the config has them."""
    return any(_flag(config, f"use_{kind}_sigmas") for kind in ("karras", "exponential", "beta"))


def _build_process(config: Config, row: ProcessClass) -> Schedule:
    if row is classes.FLOW_MATCHING:
        if _flag(config, "invert_sigmas"):
            raise ValueError(f"invert_sigmas means {classes.REVERSED_FLOW}")
        # A flow ends at σ = 1. Cosmos takes the same Euler steps from above that, on x₀ + σε.
        top = config.get("sigma_max", 1)
        if _is_within(top, 1, np.inf) and top != 1 and has_sigma_ladder(config):
            row = classes.EDM_CLASS
    if row.stages and (stages := config.get("stages", row.stages)) != 1:
        raise ValueError(
            f"stages is {stages!r}, and each stage runs between two noisy states at a resolution "
            "of its own, not from data to noise. For one stage alone, use RectifiedFlow()."
        )
    parameters = {key: config.get(key, default) for key, default in row.defaults.items()}
    for key, value in parameters.items():
        if not _is_within(value, 0, sys.float_info.max):
            raise _bad_field(key, value, "a finite number that is not negative")
    return row.process(**{key: float(value) for key, value in parameters.items()})


def _build_table(config: Config, row: TableClass, class_name: str) -> Discrete:
    fields = {key: config.get(key, default) for key, default in row.defaults.items()}
    table = Discrete(_betas(fields, row.beta_schedules, class_name))

    if (scale := fields.get("snr_shift_scale", 1)) != 1:
        if not _is_within(scale, sys.float_info.min, sys.float_info.max):
            raise _bad_field("snr_shift_scale", scale, "a positive, finite number")
        # The SNR, which is ᾱ/(1 - ᾱ), is divided by the scale.
        before = table.alphas_cumprod
        table = Discrete.from_alphas_cumprod(before / (before + float(scale) * (1 - before)))

    if _flag(fields, "rescale_betas_zero_snr"):
        # √ᾱ is mapped affinely, so that its first entry stays and its last becomes 0.
        signal = np.sqrt(table.alphas_cumprod)
        if signal[0] == signal[-1]:
            raise ValueError(
                "rescale_betas_zero_snr keeps the first ᾱ and sends the last to 0, but here they "
                "are equal. Turn it off, or use at least two steps with positive betas."
            )
        after = table.alphas_cumprod[0] * ((signal - signal[-1]) / (signal[0] - signal[-1])) ** 2
        # diffusers sets the end to 2⁻²⁴ even above the entry before it, but ᾱ cannot rise.
        after[-1] = min(row.rescaled_end, after[-2])
        table = Discrete.from_alphas_cumprod(after)
    return table


def _betas(fields: Config, beta_schedules: tuple[str, ...], class_name: str) -> Table:
    if fields.get("trained_betas") is not None:
        return _trained_betas(from_torch(fields["trained_betas"]))

    steps = fields["num_train_timesteps"]
    if not (_is_within(steps, 1, MAX_ENTRIES) and steps == int(steps)):
        raise _bad_field("num_train_timesteps", steps, f"a whole number from 1 to {MAX_ENTRIES:,}")
    shape = fields.get("beta_schedule", beta_schedules[0])
    if shape not in beta_schedules:
        choices = ", ".join(beta_schedules)
        raise _bad_field("beta_schedule", shape, f"one that {class_name} has: {choices}")
    if shape in ALPHA_BAR_CURVES:
        alpha_bar = ALPHA_BAR_CURVES[shape](np.arange(int(steps) + 1) / int(steps))
        return np.minimum(1 - alpha_bar[1:] / alpha_bar[:-1], classes.MAX_CURVE_BETA)
    start, end = (_beta(name, fields[name]) for name in ("beta_start", "beta_end"))
    return BETA_RAMPS[shape](start, end, int(steps))


def _trained_betas(values: Any) -> Table:
    betas = values.tolist() if isinstance(values, np.ndarray | jax.Array) else values
    if not (isinstance(betas, list | tuple) and 1 <= len(betas) <= MAX_ENTRIES):
        raise _bad_field("trained_betas", betas, f"null, or a list of 1 to {MAX_ENTRIES:,} numbers")
    return np.array([_beta(f"trained_betas[{k}]", beta) for k, beta in enumerate(betas)])


def _beta(field: str, value: Any) -> float:
    if not _is_within(value, 0, 1):
        raise _bad_field(field, value, "a number from 0 to 1")
    return float(value)


def _flag(config: Config, field: str) -> bool:
    value = config.get(field)
    if value not in (None, False, True):
        raise _bad_field(field, value, "true or false")
    return bool(value)


def _is_within(value: Any, low: float, high: float) -> bool:
    """Whether the value is a number from `low` to `high`."""
    # float comes first because the check against Real is slow over a long table.
    is_number = isinstance(value, (float, Real)) and not isinstance(value, bool)
    return is_number and low <= value <= high


def _bad_field(field: str, value: object, wanted: str) -> ValueError:
    return ValueError(f"{field} is {reprlib.repr(value)}, but must be {wanted}.")


def find_config(path: Path) -> Path:
    """The file that `from_diffusers` reads for a path, which may be a folder."""
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. Nothing is downloaded: for a model on the Hugging Face Hub, "
            "save its scheduler/scheduler_config.json and pass that path."
        )
    if not path.is_dir():
        return path
    for folder in (path / "scheduler", path):
        if (candidate := folder / "scheduler_config.json").is_file():
            return candidate
    raise FileNotFoundError(
        f"{path} holds neither scheduler/scheduler_config.json nor scheduler_config.json. "
        "Pass the path of the config file itself."
    )


def read_config(path: Path) -> Config:
    """The JSON object in a file."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(
            f"The file is over the limit of {MAX_FILE_BYTES // 2**20} MiB for a config. "
            "Pass the model's scheduler_config.json, not its weights."
        )
    try:
        config = json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(_why_not_json(error)) from None
    except (UnicodeDecodeError, RecursionError) as error:
        raise ValueError(
            f"The file is not readable as JSON text ({error}). "
            "Pass the model's scheduler_config.json, saved as UTF-8."
        ) from None
    if not isinstance(config, dict):
        raise ValueError(
            f"The file holds {reprlib.repr(config)}, which is not a scheduler config. "
            "Pass the model's scheduler_config.json or, for a list of betas, use Discrete(betas), "
            "which is betas:FILE on the command line."
        )
    return config


@contextlib.contextmanager
def _naming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _why_not_json(error: json.JSONDecodeError) -> str:
    text = error.doc.lstrip()
    if not text:
        return "The file is empty. Download or save the config again."
    if re.search(r"^<{7}", text, re.MULTILINE):
        return "The file has an unresolved merge conflict. Keep one side and delete the markers."
    if text.startswith("<"):
        return "The file is HTML or XML, perhaps a saved web page. Download the raw JSON file."
    return f"The file is not valid JSON ({error}). Correct it, or download it again."
