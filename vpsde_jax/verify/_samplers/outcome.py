"""What each question about a sampler answers."""

from typing import NamedTuple

from .._report import Cause, Verdict


class Outcome(NamedTuple):
    verdict: Verdict
    message: str
    cause: Cause | None = None
    diagnosis: str | None = None
    paths_needed: int | None = None
    order: float | None = None  # The one that the message gives.


def failure(
    cause: Cause, count: int, diagnosis: str, advice: str = "", order: float | None = None
) -> Outcome:
    message = f"With {count} steps, {diagnosis}. {advice}".strip()
    return Outcome("fail", message, cause, diagnosis, order=order)
