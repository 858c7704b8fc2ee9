"""The process as a shell sees it: its exit status, its standard streams and its signals.

Only a verdict may give the status 1 or 3. Python and XLA both end with 1 when they crash, so every
way to crash is caught here and given a status of its own.
"""

import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

STATUS_OF_VERDICT = {"pass": 0, "fail": 1, "inconclusive": 3}
_BAD_INPUT = 2
_CRASHED = 4
_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_STANDARD_ERROR = 2

_cleanups: list[Callable[[], None]] = []
# The thread that stops the process never releases this, so nothing is begun after its cleanup.
_lock = threading.Lock()


class Result(NamedTuple):
    """What a command prints without `--json`, what it prints with it, and its exit status."""

    text: str
    data: dict[str, Any]
    status: int = 0


class _CannotStart(Exception):
    """JAX does not run in this environment."""


def run(command: Callable[[], Result], as_json: bool) -> int:
    """Print the command's result, or one line on what went wrong. Return the exit status."""
    try:
        _tolerate_any_console()
        _start_jax()
        text, data, status = command()
        # A reader that stops early, such as head, must not change the exit status.
        with contextlib.suppress(BrokenPipeError):
            _print(json.dumps(data, allow_nan=False, indent=2) if as_json else text, sys.stdout)
        return status
    except (ValueError, OSError) as error:
        status, message = _BAD_INPUT, " ".join(str(error).splitlines())
    except _CannotStart as error:
        status, message = _CRASHED, str(error)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{_summary(error)}, in {Path(frame.filename).name}, line {frame.lineno}"
        status, message = _CRASHED, f"vpsde itself failed, so there is no result ({cause})."
    # The error may be that a stream cannot be written. The status must still get out.
    with contextlib.suppress(OSError):
        _print(f"Error: {message}", sys.stderr)
    if as_json:
        with contextlib.suppress(OSError):
            _print(json.dumps({"error": message}), sys.stdout)
    return status


def _start_jax() -> None:
    if flags := os.environ.get("XLA_FLAGS"):
        # XLA ends the process on a flag that it rejects, so try the flags in another process.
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


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def _tolerate_any_console() -> None:
    """A stream that is closed, or whose encoding lacks σ, must not turn a pass into a crash."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _print(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError:
        # Python would flush the stream again on exit, and replace the status when that failed.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def stop_on_signals() -> None:
    """From now on, a signal ends the process at once, with the shell's status of 128 + its number.

    Python runs a handler only between the main thread's instructions, and one XLA call can take
    hours. So the handler does nothing, and a second thread learns of the signal from a socket.
    """
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())
    for number in _SIGNALS:
        # nohup and background jobs ignore a signal on purpose.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: None)
    threading.Thread(target=_stop_when_signalled, args=(receiver,), daemon=True).start()


@contextlib.contextmanager
def undone_on_stop(begin: Callable[[], None], undo: Callable[[], None]) -> Iterator[None]:
    """Call `begin`, and call `undo` however the block ends, even by a signal."""
    with _lock:
        begin()
        _cleanups.append(undo)
    try:
        yield
    finally:
        with _lock:
            _cleanups.remove(undo)
            undo()


def _stop_when_signalled(receiver: socket.socket) -> None:
    (number,) = receiver.recv(1)
    _lock.acquire()
    try:
        for undo in reversed(_cleanups):
            undo()
        os.write(_STANDARD_ERROR, b"Interrupted.\n")
    finally:
        # An ordinary exit would wait for XLA to finish.
        os._exit(128 + number)
