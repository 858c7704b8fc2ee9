"""Stop at once on Ctrl-C or SIGTERM, and leave nothing behind.

Python runs a handler only between the main thread's instructions, and one XLA call can take hours.
So a second thread hears of the signal, tidies up and ends the process.
"""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_STANDARD_ERROR = 2

_cleanups: list[Callable[[], None]] = []
# The stopping thread keeps this to the end, so nothing is begun after it has tidied up.
_lock = threading.Lock()


def stop_on_signals() -> None:
    """From now on, a signal ends the process with the shell's status for it, 128 + its number."""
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
