"""The table of ᾱ that a class builds from its config."""

import sys

import numpy as np

from ..discrete import MAX_ENTRIES, Discrete
from .classes import (
    ALPHA_BAR_CURVES,
    BETA_RAMPS,
    Table,
    TableClass,
    betas_along,
    divide_snr,
    rescale_to_zero_snr,
)
from .fields import Config, as_list, bad_field, flag, is_number

RAMP_FIELDS = ("beta_schedule", "num_train_timesteps", "beta_start", "beta_end")


def build_table(config: Config, scheduler: TableClass, name: str | None) -> Discrete:
    fields = {key: config.get(key, default) for key, default in scheduler.defaults.items()}

    schedule = Discrete(_betas(fields, scheduler.beta_schedules, name or "diffusers"))
    if (scale := fields.get("snr_shift_scale", 1)) != 1:
        if not (is_number(scale) and 0 < scale <= sys.float_info.max):
            raise bad_field("snr_shift_scale", scale, "a positive, finite number")
        schedule = Discrete.from_alphas_cumprod(divide_snr(schedule.alphas_cumprod, float(scale)))
    if flag(fields, "rescale_betas_zero_snr"):
        schedule = _rescaled(schedule.alphas_cumprod, scheduler.rescaled_end)
    return schedule


def class_from_fields(config: Config) -> TableClass:
    """Stand in for a missing `_class_name`, where every class would give the same table."""
    needed: tuple[str, ...] = RAMP_FIELDS
    if config.get("trained_betas") is not None:
        needed = ("trained_betas",)
    elif config.get("beta_schedule") in tuple(ALPHA_BAR_CURVES):
        needed = ("beta_schedule", "num_train_timesteps")

    if missing := [field for field in needed if field not in config]:
        raise ValueError(
            f"This is not a scheduler config: it has no _class_name, and no {', '.join(missing)}. "
            "Pass the model's scheduler_config.json, or add what is missing."
        )
    if flag(config, "rescale_betas_zero_snr") or config.get("snr_shift_scale", 1) != 1:
        raise ValueError(
            "The config has no _class_name, and classes differ on rescale_betas_zero_snr and "
            "snr_shift_scale. Add _class_name, or pass the scheduler object, not its config."
        )
    return TableClass(dict.fromkeys(needed), (*BETA_RAMPS, *ALPHA_BAR_CURVES))


def _betas(fields: Config, beta_schedules: tuple[str, ...], class_name: str) -> Table:
    if fields.get("trained_betas") is not None:
        return _trained_betas(as_list(fields["trained_betas"]))

    steps = fields["num_train_timesteps"]
    if not (is_number(steps) and 1 <= steps <= MAX_ENTRIES and steps == int(steps)):
        raise bad_field("num_train_timesteps", steps, f"a whole number from 1 to {MAX_ENTRIES:,}")
    shape = fields.get("beta_schedule", beta_schedules[0])
    if shape not in beta_schedules:
        choices = ", ".join(beta_schedules)
        raise bad_field("beta_schedule", shape, f"one that {class_name} has: {choices}")
    if shape in ALPHA_BAR_CURVES:
        return betas_along(ALPHA_BAR_CURVES[shape], int(steps))

    for field in ("beta_start", "beta_end"):
        if not (is_number(fields[field]) and 0 <= fields[field] <= 1):
            raise bad_field(field, fields[field], "a number from 0 to 1")
    return BETA_RAMPS[shape](float(fields["beta_start"]), float(fields["beta_end"]), int(steps))


def _trained_betas(betas: object) -> Table:
    if not (isinstance(betas, list | tuple) and 1 <= len(betas) <= MAX_ENTRIES):
        raise bad_field("trained_betas", betas, f"null, or a list of 1 to {MAX_ENTRIES:,} numbers")
    for index, beta in enumerate(betas):
        if not (is_number(beta) and 0 <= beta <= 1):
            raise bad_field(f"trained_betas[{index}]", beta, "a number from 0 to 1")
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
