"""Read a Hugging Face diffusers scheduler config, with neither torch nor diffusers."""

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

import numpy as np

from ..._core.file_formats import naming_other_formats
from ..discrete import MAX_ENTRIES, Discrete
from .classes import (
    ALPHA_BAR_CURVES,
    BETA_RAMPS,
    CLASSES,
    EDM,
    FLOW_MATCHING,
    OtherClass,
    Table,
    TableClass,
    betas_along,
    divide_snr,
    rescale_to_zero_snr,
)

Config = Mapping[str, Any]

# Room for MAX_ENTRIES trained betas at full precision, one to a line.
MAX_FILE_BYTES = 64 * 2**20

_RAMP_FIELDS = ("beta_schedule", "num_train_timesteps", "beta_start", "beta_end")
_FIELDS = (
    *_RAMP_FIELDS,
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
        with naming_other_formats(path), _naming_the_file(path):
            config = _read_config(path)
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


@contextlib.contextmanager
def _naming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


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


def _read_config(path: Path) -> Config:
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


def _why_not_json(error: json.JSONDecodeError) -> str:
    text = error.doc.lstrip()
    if not text:
        return "The file is empty. Download or save the config again."
    if re.search(r"^<{7}", text, re.MULTILINE):
        return "The file has an unresolved merge conflict. Keep one side and delete the markers."
    if text.startswith("<"):
        return "The file is HTML or XML, perhaps a saved web page. Download the raw JSON file."
    return f"The file is not valid JSON ({error}). Correct it, or download it again."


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
    own = np.asarray(_as_list(own_table), dtype=np.float64)
    # Each factor of the running product adds at most one rounding error.
    rounding = len(expected) * float(np.finfo(np.float32).eps)
    return own.shape == expected.shape and np.allclose(own, expected, rtol=rounding, atol=1e-5)


def _from_config(config: Config) -> Discrete:
    _refuse_misspelt_fields(config)
    _refuse_other_processes(config)
    name = config.get("_class_name")
    scheduler = _class_from_fields(config) if name is None else _class_named(name)
    fields = {key: config.get(key, default) for key, default in scheduler.defaults.items()}

    schedule = Discrete(_betas(fields, scheduler.beta_schedules, name or "diffusers"))
    if (scale := fields.get("snr_shift_scale", 1)) != 1:
        if not (_is_number(scale) and 0 < scale <= sys.float_info.max):
            raise _bad_field("snr_shift_scale", scale, "a positive, finite number")
        schedule = Discrete.from_alphas_cumprod(divide_snr(schedule.alphas_cumprod, float(scale)))
    if _flag(fields, "rescale_betas_zero_snr"):
        schedule = _rescaled(schedule.alphas_cumprod, scheduler.rescaled_end)
    return schedule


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
    if _flag(config, "use_flow_sigmas"):
        raise _no_table("use_flow_sigmas", FLOW_MATCHING)
    if config.get("prediction_type") == "flow_prediction":
        raise _no_table("prediction_type 'flow_prediction'", FLOW_MATCHING)
    if config.get("timestep_type") == "continuous" and config.get("sigma_max") is not None:
        raise _no_table("timestep_type 'continuous' with sigma_max", EDM)


def _class_named(name: object) -> TableClass:
    if not isinstance(name, str):
        raise _bad_field("_class_name", name, "a class's name, such as 'DDPMScheduler'")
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


def _betas(fields: Config, beta_schedules: tuple[str, ...], class_name: str) -> Table:
    if fields.get("trained_betas") is not None:
        return _trained_betas(_as_list(fields["trained_betas"]))

    steps = fields["num_train_timesteps"]
    if not (_is_number(steps) and 1 <= steps <= MAX_ENTRIES and steps == int(steps)):
        raise _bad_field("num_train_timesteps", steps, f"a whole number from 1 to {MAX_ENTRIES:,}")
    shape = fields.get("beta_schedule", beta_schedules[0])
    if shape not in beta_schedules:
        choices = ", ".join(beta_schedules)
        raise _bad_field("beta_schedule", shape, f"one that {class_name} has: {choices}")
    if shape in ALPHA_BAR_CURVES:
        return betas_along(ALPHA_BAR_CURVES[shape], int(steps))

    for field in ("beta_start", "beta_end"):
        if not (_is_number(fields[field]) and 0 <= fields[field] <= 1):
            raise _bad_field(field, fields[field], "a number from 0 to 1")
    return BETA_RAMPS[shape](float(fields["beta_start"]), float(fields["beta_end"]), int(steps))


def _trained_betas(betas: object) -> Table:
    if not (isinstance(betas, list | tuple) and 1 <= len(betas) <= MAX_ENTRIES):
        raise _bad_field("trained_betas", betas, f"null, or a list of 1 to {MAX_ENTRIES:,} numbers")
    for index, beta in enumerate(betas):
        if not (_is_number(beta) and 0 <= beta <= 1):
            raise _bad_field(f"trained_betas[{index}]", beta, "a number from 0 to 1")
    return np.asarray(betas, dtype=np.float64)


def _rescaled(alpha_bar: Table, end: float) -> Discrete:
    if alpha_bar[0] == alpha_bar[-1]:
        raise ValueError(
            "rescale_betas_zero_snr keeps the first ᾱ and sends the last to 0, but here they are "
            "equal. Turn it off, or use at least two steps with positive betas."
        )
    alpha_bar = rescale_to_zero_snr(alpha_bar)
    # diffusers sets the end to 2⁻²⁴ even above the entry before it, but ᾱ cannot rise.
    return Discrete.from_alphas_cumprod(np.append(alpha_bar[:-1], min(end, alpha_bar[-2])))


def _flag(config: Config, field: str) -> bool:
    value = config.get(field)
    if value not in (None, False, True):
        raise _bad_field(field, value, "true or false")
    return bool(value)


def _is_number(value: object) -> bool:
    # float comes first because the check against Real is slow over a long table.
    return isinstance(value, (float, Real)) and not isinstance(value, bool)


def _as_list(values: Any) -> Any:
    # Unlike np.asarray, tolist works for a torch tensor on any device and of any dtype.
    return values.tolist() if hasattr(values, "tolist") else values


def _bad_field(field: str, value: object, wanted: str) -> ValueError:
    return ValueError(f"{field} is {reprlib.repr(value)}, but must be {wanted}.")


def _no_table(evidence: str, other: OtherClass) -> ValueError:
    return ValueError(f"{evidence} means {other.kind}. {other.remedy}")
