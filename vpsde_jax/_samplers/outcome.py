"""What the questions about a sampler answer."""

from typing import Any, Literal, NamedTuple


class Fault(NamedTuple):
    cause: Any  # One of a report's.
    steps: int
    diagnosis: str
    row: int | None = None  # Of that count's table.
    advice: str = ""
    order: float | None = None


class Outcome(NamedTuple):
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
