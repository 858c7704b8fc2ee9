"""Exit statuses. Only a verdict may give 1 or 3, and Python's own status for a crash is 1."""

import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

import vpsde_jax as vp

from . import output

_VERDICTS = {"pass": 0, "fail": 1, "inconclusive": 3}
_BAD_INPUT = 2
_CRASHED = 4


class _CannotStart(Exception):
    """JAX does not run in this environment."""


def finish(report: "vp.Report", as_json: bool, **typed: Any) -> None:
    """Print a report, with the `typed` options first among its settings, and exit."""
    others = {name: value for name, value in report.settings.items() if name not in typed}
    report = dataclasses.replace(report, settings=typed | others)
    output.show(str(report), report.to_dict(), as_json)
    raise typer.Exit(_VERDICTS[report.verdict])


def with_exit_statuses(command: Callable[..., None]) -> Callable[..., None]:
    """Turn whatever goes wrong into one line and a status."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            output.tolerate_any_console()
            _start_jax()
            return command(**options)
        except typer.Exit:
            raise
        except (ValueError, OSError) as error:
            status, message = _BAD_INPUT, str(error)
        except _CannotStart as error:
            status, message = _CRASHED, str(error)
        except Exception as error:
            status, message = _CRASHED, _describe_crash(error)
        _print_error(" ".join(message.splitlines()), options["as_json"])
        raise typer.Exit(status)

    return run


def _start_jax() -> None:
    if flags := os.environ.get("XLA_FLAGS"):
        # XLA ends the process with status 1 on a flag that it rejects, so another goes first.
        trial = [sys.executable, "-P", "-c", "import jax; jax.devices()"]
        if subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True).returncode:
            raise _CannotStart(
                f"JAX cannot start with XLA_FLAGS={flags!r}. Correct or unset it. For JAX's own "
                f"message, run: python -c '{trial[-1]}'"
            )
    try:
        import jax

        jax.devices()
    except Exception as error:
        platforms = os.environ.get("JAX_PLATFORMS", "")
        raise _CannotStart(
            f"JAX cannot start with JAX_PLATFORMS={platforms!r} ({_summary(error)}). Check the "
            "installation of JAX and its device, or set JAX_PLATFORMS=cpu."
        ) from error


def _describe_crash(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{Path(frame.filename).name}, line {frame.lineno}"
    return f"vpsde itself failed, so there is no result ({_summary(error)}, in {place})."


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def _print_error(message: str, as_json: bool) -> None:
    # The error may be that a stream cannot be written. The status must still get out.
    with contextlib.suppress(OSError):
        output.print_line(f"Error: {message}", sys.stderr)
    if as_json:
        with contextlib.suppress(OSError):
            output.print_line(json.dumps({"error": message}), sys.stdout)
