"""Read a Hugging Face diffusers scheduler config, with neither torch nor diffusers.

Find and read a scheduler_config.json.
"""

import contextlib
import json
import os
import re
import reprlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._core.files import naming_other_formats
from .base import Schedule
from .diffusers_classes import (
    CLASSES,
    EDM_CLASS,
    FLOW_MATCHING,
    RAMP_FIELDS,
    REVERSED_FLOW,
    Config,
    OtherClass,
    ProcessClass,
    Table,
    TableClass,
    as_list,
    bad_field,
    build_table,
    class_from_fields,
    flag,
    is_number,
)
from .discrete import Discrete

_FIELDS = (
    *RAMP_FIELDS,
    "_class_name",
    "trained_betas",
    "rescale_betas_zero_snr",
    "snr_shift_scale",
    "use_flow_sigmas",
    "prediction_type",
    "timestep_type",
    "sigma_min",
    "sigma_max",
    "beta_min",
    "beta_max",
    "invert_sigmas",
    "stages",
)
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
        with naming_other_formats(path), naming_the_file(path):
            config = read_config(path)
        with naming_the_file(path):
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
    name = next((base.__name__ for base in lineage if base.__name__ in CLASSES), own_name)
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
    own = np.asarray(as_list(own_table), dtype=np.float64)
    # Each factor of the running product adds at most one rounding error.
    rounding = len(expected) * float(np.finfo(np.float32).eps)
    return own.shape == expected.shape and np.allclose(own, expected, rtol=rounding, atol=1e-5)


def _from_config(config: Config) -> Schedule:
    _refuse_misspelt_fields(config)
    name = config.get("_class_name")
    scheduler = None if name is None else _class_named(name)
    process = scheduler if isinstance(scheduler, ProcessClass) else _process_in_fields(config)
    if scheduler is FLOW_MATCHING and _leaves_the_flow(config):
        process = EDM_CLASS
    if process is not None:
        return _build_process(config, process)
    table = scheduler if isinstance(scheduler, TableClass) else class_from_fields(config)
    return build_table(config, table, name)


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


def _process_in_fields(config: Config) -> ProcessClass | None:
    # These describe the model, so they count even in a class that does not read them.
    if flag(config, "use_flow_sigmas") or config.get("prediction_type") == "flow_prediction":
        return FLOW_MATCHING
    if config.get("timestep_type") == "continuous" and config.get("sigma_max") is not None:
        return EDM_CLASS
    return None


def _leaves_the_flow(config: Config) -> bool:
    """A flow ends at σ = 1. Cosmos takes the same Euler steps from above that, on x₀ + σε."""
    top = config.get("sigma_max", 1)
    above = is_number(top) and top > 1
    return above and has_sigma_ladder(config) and not flag(config, "invert_sigmas")


def has_sigma_ladder(config: Config) -> bool:
    """Whether the grid runs from `sigma_max` to `sigma_min`, if the config has them."""
    return any(flag(config, f"use_{kind}_sigmas") for kind in ("karras", "exponential", "beta"))


def _build_process(config: Config, scheduler: ProcessClass) -> Schedule:
    if scheduler is FLOW_MATCHING and flag(config, "invert_sigmas"):
        raise _other_process("invert_sigmas", REVERSED_FLOW)
    if scheduler.stages and (stages := config.get("stages", scheduler.stages)) != 1:
        raise ValueError(
            f"stages is {stages!r}, and each stage runs between two noisy states at a resolution "
            "of its own, not from data to noise. For one stage alone, use RectifiedFlow()."
        )
    parameters = {key: config.get(key, default) for key, default in scheduler.defaults.items()}
    for key, value in parameters.items():
        if not (is_number(value) and 0 <= value <= sys.float_info.max):
            raise bad_field(key, value, "a finite number that is not negative")
    return scheduler.process(**{key: float(value) for key, value in parameters.items()})


def _class_named(name: object) -> TableClass | ProcessClass:
    if not isinstance(name, str):
        raise bad_field("_class_name", name, "a class's name, such as 'DDPMScheduler'")
    scheduler = CLASSES.get(name.removeprefix("Flax"))
    if isinstance(scheduler, TableClass | ProcessClass):
        return scheduler
    if isinstance(scheduler, OtherClass):
        raise _other_process(name, scheduler)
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


def _other_process(evidence: str, other: OtherClass) -> ValueError:
    return ValueError(f"{evidence} means {other.kind}. {other.remedy}")


# Room for MAX_ENTRIES trained betas at full precision, one to a line.
MAX_FILE_BYTES = 64 * 2**20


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
def naming_the_file(path: Path) -> Iterator[None]:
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
