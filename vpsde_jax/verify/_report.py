"""A verdict and its evidence."""

import dataclasses
import importlib.metadata
import math
import os
import sys
from typing import Any, Literal

import jax

from .._core.formatting import Row, format_table, format_value, json_ready
from .._version import __version__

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
    "like",
    # Of a loss, beside some of those above.
    "target",
]

_ROWS_SHOWN = 24  # So that a report fits on a screen.


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A verdict and its evidence. It prints as a table, and is true only if it passed.

    A field that does not apply to the verdict is None.

    Attributes:
        verdict: "pass", "fail", or "inconclusive" if nothing failed but too little was shown.
        message: What was found, and where.
        rows: The table, as one dict for each row.
        settings: What it takes to repeat the run.
        cause: A word for the test that failed, such as "std" or "coefficients".
        diagnosis: The mistake in a formula or a sampler.
        detectable: The errors in the "mean" and the "std", as shares of σ, that this run would find
            99% of the time.
        paths_needed: About how many paths would settle an inconclusive run.
        steps_needed: The fewest equal steps that would cure a failure on bias.
        order: A sampler's order of convergence, in law if it draws noise. NaN if it cannot be seen.
        start_error: How far a sampler's "mean" and "std" would move if it started from pure noise.
            It is not judged.
        eta: A sampler's fresh noise in a typical step, as DDIM's η.
        model_calls: The calls in one run of a sampler, at the step count that `trace` shows.
        trace: A sampler's signal and noise at each call on one-point data, at the step count that
            fails or else at the largest.
        notes: Lines that are printed under the table.
        weighting: The name of a loss's weighting, with its parameters, if it is a known one.
    """

    verdict: Verdict
    message: str
    rows: list[Row]
    settings: dict[str, Any]
    cause: Cause | None = None
    diagnosis: str | None = None
    detectable: dict[str, float] | None = None
    paths_needed: int | None = None
    steps_needed: int | None = None
    order: float | None = None
    start_error: dict[str, float] | None = None
    eta: float | None = None
    model_calls: int | None = None
    trace: list[Row] | None = None
    notes: tuple[str, ...] = ()
    weighting: str | None = None

    @property
    def passed(self) -> bool:
        """Whether the verdict is "pass"."""
        return self.verdict == "pass"

    def assert_passed(self) -> None:
        """Raise an AssertionError that holds the whole report, unless it passed."""
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values, for strict JSON.

        Returns:
            Every field and `passed`, with lists for arrays and None for NaN and infinity.
        """
        return json_ready(vars(self) | {"passed": self.passed})

    def __bool__(self) -> bool:
        if not self.passed and "PYTEST_CURRENT_TEST" in os.environ:
            # pytest cuts a repr short in `assert report`, but shows a failing test's output whole.
            print(self, file=sys.stderr)
        return self.passed

    def __repr__(self) -> str:
        stride = math.ceil(len(self.rows) / _ROWS_SHOWN)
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
    """The settings that are not None, with a key written out, and the versions in use."""
    if (key := settings.get("key")) is not None:
        settings["key"] = f"{jax.random.key_impl(key)}{jax.random.key_data(key).tolist()}"
    versions = {
        "vpsde-jax": __version__,
        "jax": jax.__version__,
        "diffrax": importlib.metadata.version("diffrax"),  # It may not have been imported.
    }
    return {name: value for name, value in settings.items() if value is not None} | versions
