"""Read a Hugging Face diffusers scheduler config, with neither torch nor diffusers."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.file_formats import naming_other_formats
from ..discrete import Discrete
from .classes import (
    CLASSES,
    EDM,
    FLOW_MATCHING,
    OtherClass,
    Table,
    TableClass,
)
from .config_file import find_config, naming_the_file, read_config
from .fields import Config, as_list, bad_field, flag
from .table import RAMP_FIELDS, build_table, class_from_fields

_FIELDS = (
    *RAMP_FIELDS,
    "_class_name",
    "trained_betas",
    "rescale_betas_zero_snr",
    "snr_shift_scale",
    "use_flow_sigmas",
    "prediction_type",
    "timestep_type",
    "sigma_max",
)
_USE_OWN_TABLE = "give its table to Discrete.from_alphas_cumprod"


def from_diffusers(source: object) -> Discrete:
    """The table of ᾱ that diffusers builds from a scheduler config, computed in float64.

    `source` is the path of a `scheduler_config.json`, of its folder or of a model's folder; a
    config as a dict; or a scheduler object. A config that is broken, of an unknown class or not
    variance-preserving raises `ValueError`, and a missing one raises `FileNotFoundError`.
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


def _from_scheduler(scheduler: Any) -> Discrete:
    own_table = getattr(scheduler, "alphas_cumprod", None)
    # A subclass can do anything, so it counts as its base only if there is a table to check.
    lineage = (type(scheduler),) if own_table is None else type(scheduler).__mro__
    name = next((base.__name__ for base in lineage if base.__name__ in CLASSES), None)
    # The config's own `_class_name` may be absent, or left over from another class.
    schedule = _from_config({**scheduler.config, "_class_name": name or type(scheduler).__name__})
    if own_table is not None and not _agree_in_float32(own_table, schedule.alphas_cumprod):
        raise ValueError(
            f"This {type(scheduler).__name__}'s alphas_cumprod is not the table that its config "
            "describes: a subclass, a cast or later code has changed one of them. "
            f"To use the scheduler as it is now, {_USE_OWN_TABLE}."
        )
    return schedule


def _agree_in_float32(own_table: Any, expected: Table) -> bool:
    own = np.asarray(as_list(own_table), dtype=np.float64)
    # Each factor of the running product adds at most one rounding error.
    rounding = len(expected) * float(np.finfo(np.float32).eps)
    return own.shape == expected.shape and np.allclose(own, expected, rtol=rounding, atol=1e-5)


def _from_config(config: Config) -> Discrete:
    _refuse_misspelt_fields(config)
    _refuse_other_processes(config)
    name = config.get("_class_name")
    scheduler = class_from_fields(config) if name is None else _class_named(name)
    return build_table(config, scheduler, name)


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


def _refuse_other_processes(config: Config) -> None:
    # These describe the model, so they count even in a class that does not read them.
    if flag(config, "use_flow_sigmas"):
        raise _no_table("use_flow_sigmas", FLOW_MATCHING)
    if config.get("prediction_type") == "flow_prediction":
        raise _no_table("prediction_type 'flow_prediction'", FLOW_MATCHING)
    if config.get("timestep_type") == "continuous" and config.get("sigma_max") is not None:
        raise _no_table("timestep_type 'continuous' with sigma_max", EDM)


def _class_named(name: object) -> TableClass:
    if not isinstance(name, str):
        raise bad_field("_class_name", name, "a class's name, such as 'DDPMScheduler'")
    scheduler = CLASSES.get(name.removeprefix("Flax"))
    if isinstance(scheduler, TableClass):
        return scheduler
    if isinstance(scheduler, OtherClass):
        raise _no_table(name, scheduler)
    if name.endswith("Pipeline"):
        raise ValueError(
            f"{name} is a pipeline, as in model_index.json, not a scheduler. "
            "Pass the model's folder, its scheduler/scheduler_config.json or pipeline.scheduler."
        )
    hint = " Its name suggests flow matching." if "flow" in name.lower() else ""
    raise ValueError(
        f"{name!r} is not a scheduler class of diffusers 0.44, so its table is unknown.{hint} "
        f"Pass a scheduler_config.json or, for a custom variance-preserving class, "
        f"{_USE_OWN_TABLE}."
    )


def _no_table(evidence: str, other: OtherClass) -> ValueError:
    return ValueError(f"{evidence} means {other.kind}. {other.remedy}")
