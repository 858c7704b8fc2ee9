"""The exit status, the standard streams and signals."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from command_line import as_json, vpsde

import vpsde_jax as vp
from vpsde_jax.cli.process import Result, run

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals.")


@pytest.mark.parametrize(("verdict", "status"), [("pass", 0), ("fail", 1), ("inconclusive", 3)])
def test_verdicts_set_the_exit_status(verdict, status, verdicts):
    verdicts.verdict = verdict
    assert as_json("verify", status)["verdict"] == verdict
    assert vpsde("verify", status).stdout.startswith(verdict.upper())


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "vpsde_jax", "verify", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Simulate" in result.stdout
    assert not [line for line in result.stderr.splitlines() if line.endswith((" jax", " numpy"))]


def test_the_version_is_printed():
    assert vpsde("--version").stdout == f"vpsde {vp.__version__}\n"


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (ValueError("one\ntwo"), 2, "one two"),
        (PermissionError("locked"), 2, "locked"),
        (RuntimeError("one\ntwo"), 4, "RuntimeError: one, in test_process.py"),
        (EOFError(), 4, "EOFError, in"),
        (MemoryError(), 4, "MemoryError, in"),
    ],
)
def test_an_error_is_one_line_and_no_verdict(error, status, message, monkeypatch):
    def crash(*_, **__):
        raise error

    monkeypatch.setattr(vp.verify, "moments", crash)
    result = vpsde("verify --json", status)
    printed = json.loads(result.stdout)["error"]
    assert message in printed
    assert result.stderr.splitlines() == [f"Error: {printed}"]
    assert not vpsde("verify", status).stdout


def test_a_flag_that_xla_rejects_is_no_verdict(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_no_such_flag=1")
    assert "XLA_FLAGS='--xla_no_such_flag=1'" in as_json("verify", 4)["error"]


def test_a_device_that_does_not_start_is_no_verdict(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setattr(jax, "devices", lambda: int("no device"))
    assert "JAX_PLATFORMS='cuda' (ValueError" in as_json("verify", 4)["error"]


def failing():
    return Result("σ", {}, 1)


def test_a_console_that_is_closed_or_lacks_a_letter_keeps_the_verdict(monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", console)
    monkeypatch.setattr(sys, "stderr", None)
    assert run(failing, False) == 1
    assert console.buffer.getvalue().strip() == rb"\u03c3"
    sys.stderr.close()


@posix_only
def test_a_reader_that_stops_early_keeps_the_verdict(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    # Closing flushes the stream, as Python does on exit. That must not raise either.
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert run(failing, False) == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs a device that is full.")
def test_streams_that_cannot_be_written_are_no_verdict(monkeypatch):
    with open("/dev/full", "w") as out, open("/dev/full", "w") as err:
        monkeypatch.setattr(sys, "stdout", out)
        monkeypatch.setattr(sys, "stderr", err)
        assert run(failing, True) == 2


def status_after(signals, script):
    """Signal a script once it has printed a line."""
    with subprocess.Popen([sys.executable, "-u", "-c", script], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().strip() == b"ready"
            for number in signals:
                process.send_signal(number)
            return process.wait(timeout=20)
        finally:
            process.kill()


# A command that has written half of a file, and is in an XLA call that never ends.
STUCK = """
import pathlib, signal, sys, threading, jax, numpy
from vpsde_jax.cli import inspection, main, output

def schedule(options):
    loop = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, jax.numpy.cos, x))
    loop(0.0)
    with output.whole_file(pathlib.Path("paths.npz")) as partial:
        partial.write_text("half")
        threading.Timer(0.1, print, ["ready"]).start()
        numpy.asarray(loop(1.0))

inspection.schedule = schedule
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.argv[1:] = ["schedule"]
main()
"""
WAITING = """
import signal, time
from vpsde_jax.cli.process import stop_on_signals
signal.signal(signal.SIGTERM, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.{})
stop_on_signals()
print("ready")
time.sleep(60)
"""


@posix_only
def test_ctrl_c_does_not_wait_for_xla_and_leaves_the_old_file():
    Path("paths.npz").write_text("old")
    assert status_after([signal.SIGINT], STUCK) == 130
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("paths.npz", "old")]


@posix_only
def test_a_hangup_stops_the_process_unless_it_was_ignored():
    assert status_after([signal.SIGHUP], WAITING.format("SIG_DFL")) == 129
    assert status_after([signal.SIGHUP, signal.SIGTERM], WAITING.format("SIG_IGN")) == 143
