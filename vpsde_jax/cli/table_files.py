"""A file of betas or of ᾱ as a schedule."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from .._schedules.discrete import Discrete
from .number_files import read_numbers

# What a file holds, as it is written before the file's name.
TABLES: dict[str, Callable[[np.ndarray], Discrete]] = {
    "betas": Discrete,
    "alphas-cumprod": Discrete.from_alphas_cumprod,
}


def read_table(path: Path, build: Callable[[np.ndarray], Discrete]) -> Discrete:
    values = np.atleast_1d(read_numbers(path).squeeze())
    try:
        return build(values)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_presumed_betas(path: Path) -> Discrete:
    """Every column of a schedule lies in [0, 1], so the wrong one would pass for betas."""
    table = read_table(path, Discrete)
    betas = np.asarray(table.betas)
    if betas.size > 2 and betas[0] > 0.9:
        likeness = f"starts at {betas[0]:g}, like alphas or alphas_cumprod"
    elif betas.size > 2 and _ends_in_pure_noise(betas):
        likeness = f"rises to {betas.max():g}, like 1 - alphas_cumprod or its square root"
    else:
        return table
    raise ValueError(
        f"{path} {likeness}, and as betas it would erase the signal early. Give a file of ᾱ as "
        f"alphas-cumprod:FILE or, if these are betas, write betas:{path}."
    )


def _ends_in_pure_noise(betas: np.ndarray) -> bool:
    """Whether the last three steps, or the last quarter, would have no signal left to remove."""
    # Three quarters of the way along, DDPM keeps ᾱ = 3e-3 and the cosine schedule 0.14.
    erased_early = np.prod(1 - betas[: 3 * betas.size // 4]) < 1e-4
    # Small betas that merely run for long, as DDPM's do over 4000 steps, are no sign of a mix-up.
    return bool(betas[-3] > 0.9 or (erased_early and betas.max() > 0.3))
