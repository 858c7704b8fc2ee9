"""A verdict and its evidence."""

import dataclasses
import importlib.metadata
import os
import sys
from typing import Any, Literal

import jax

from .. import __version__
from .._core.formatting import Row, format_table, format_value, json_ready

Verdict = Literal["pass", "fail", "inconclusive"]
Cause = Literal[
    "non-finite",
    # Of samples.
    "bias",
    "scheme",
    "mean",
    "std",
    "shape",
    "coordinates",
    "paths",
    "times",
    "repeats",
    "x0",
    # Of a formula.
    "batch",
    "coefficients",
    "in-place",
    "linearity",
    "range",
    # Of a sampler.
    "model calls",
    "start",
    "time",
    "prediction",
    "step",
    "variance",
    "noise",
    "end",
    "flow",
    "law",
    "order",
    "weights",
]

_ROWS_SHOWN = 24


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """True only if the verdict is "pass"."""

    verdict: Verdict
    message: str
    rows: list[Row]
    settings: dict[str, Any]  # What it takes to repeat the run.
    cause: Cause | None = None  # Which test failed.
    diagnosis: str | None = None  # The mistake in a formula or a sampler.
    detectable: dict[str, float] | None = None  # The mean and std errors found 99% of the time.
    paths_needed: int | None = None
    steps_needed: int | None = None
    order: float | None = None  # A deterministic sampler's.
    start_error: dict[str, float] | None = None  # A sampler's, from starting at pure noise.
    eta: float | None = None  # A sampler's fresh noise in a typical step, as DDIM's η.
    model_calls: int | None = None  # In one run of a sampler, at the count that `trace` shows.
    # A sampler's states on one-point data, at the count that fails or else at the largest.
    trace: list[Row] | None = None
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def assert_passed(self) -> None:
        """Raise an AssertionError that holds the whole report, unless it passed."""
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """Plain values for strict JSON, with None for NaN and infinity."""
        return json_ready(vars(self) | {"passed": self.passed})

    def __bool__(self) -> bool:
        if not self.passed and "PYTEST_CURRENT_TEST" in os.environ:
            # pytest cuts a repr short in `assert report`, but shows a failing test's output whole.
            print(self, file=sys.stderr)
        return self.passed

    def __repr__(self) -> str:
        stride = -(-len(self.rows) // _ROWS_SHOWN)
        # An odd stride keeps both kinds of row where means and variances alternate.
        shown = self.rows[:: stride | 1]
        notes = list(self.notes)
        if stride > 1:
            notes.insert(0, f"{len(shown)} of {len(self.rows)} rows; to_dict() has all.")
        settings = ", ".join(
            f"{name}={format_value(value)}" for name, value in self.settings.items()
        )
        parts = [
            f"{self.verdict.upper()}: {self.message}",
            format_table(shown),
            "\n".join([*notes, f"Run: {settings}"]),
        ]
        return "\n\n".join(part for part in parts if part)


def run_settings(**settings: Any) -> dict[str, Any]:
    """The settings that were given, with a key as its words, and the versions in use."""
    if (key := settings.get("key")) is not None:
        settings["key"] = f"{jax.random.key_impl(key)}{jax.random.key_data(key).tolist()}"
    versions = {
        "vpsde-jax": __version__,
        "jax": jax.__version__,
        "diffrax": importlib.metadata.version("diffrax"),  # It may not have been imported.
    }
    return {name: value for name, value in settings.items() if value is not None} | versions
