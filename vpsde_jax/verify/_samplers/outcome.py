"""What each question about a sampler answers."""

from typing import NamedTuple

from .._report import Cause, Verdict


class Outcome(NamedTuple):
    verdict: Verdict
    message: str
    cause: Cause | None = None
    diagnosis: str | None = None
    paths_needed: int | None = None


def failure(cause: Cause, count: int, diagnosis: str, advice: str = "") -> Outcome:
    return Outcome("fail", f"With {count} steps, {diagnosis}. {advice}".strip(), cause, diagnosis)
