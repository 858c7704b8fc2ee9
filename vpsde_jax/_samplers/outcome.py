"""A check of a sampler raises a `Fault`, and a verdict ends in an `Outcome`."""

import dataclasses
from typing import Any, Literal, NamedTuple

IF_MEANT = "If that is meant, pass order=1."


@dataclasses.dataclass(eq=False)
class Fault(Exception):
    """A mistake in a sampler. The first one that is raised ends the verdict."""

    cause: Any  # A report's `Cause`.
    steps: int  # The count at which it shows.
    diagnosis: str
    row: int | None = None  # Of that count's table.
    advice: str = ""
    order: float | None = None


class Outcome(NamedTuple):
    """The part of a report that is the verdict."""

    verdict: Literal["pass", "fail", "inconclusive"]
    message: str
    cause: Any = None
    diagnosis: str | None = None
    order: float | None = None
    paths_needed: int | None = None
    fault: Fault | None = None

    @classmethod
    def of(cls, fault: Fault) -> "Outcome":
        message = f"With {fault.steps} steps, {fault.diagnosis}. {fault.advice}".strip()
        return cls("fail", message, fault.cause, fault.diagnosis, fault.order, fault=fault)
