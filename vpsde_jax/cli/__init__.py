"""The `vpsde` command. It parses, prints and draws, and holds no mathematics.

A command has two halves: a dataclass that declares its options, and a function of the same name
that takes them and returns a `Result`. typer sees only the dataclasses. The function's module is
imported once they are parsed, so `--help` needs no JAX, and `schedule` and `check` no diffrax.

    options.py       Every command's options. Start here.
    simulation.py    The commands that run a solver: `verify`, `simulate` and `converge`.
    inspection.py    Those that look at what exists: `check`, `audit` and `schedule`.
    parsing.py       An option's text as a schedule, a solver or an array.
    number_files.py  Lists of numbers, as people type and save them.
    stored_run.py    The file that `simulate` writes and `check` reads.
    output.py        Files that are written whole and never over an input, figures and progress.
    process.py       The exit status, the standard streams and signals.
"""

import gc
import pkgutil
from typing import Annotated

import typer

from .._version import __version__
from .options import Audit, Check, Command, Converge, Schedule, Simulate, Verify
from .process import run, stop_on_signals

_FUNCTIONS: dict[type[Command], str] = {
    Verify: "simulation:verify",
    Simulate: "simulation:simulate",
    Check: "inspection:check",
    Audit: "inspection:audit",
    Converge: "simulation:converge",
    Schedule: "inspection:schedule",
}
# Importing JAX makes many objects that never die, and scanning them slows a short run.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def _run(options: Command, version: bool) -> None:
    """typer calls a command's dataclass as it would a function, and passes the result here."""
    name = f"{__name__}.{_FUNCTIONS[type(options)]}"
    raise typer.Exit(run(lambda: pkgutil.resolve_name(name)(options), options.as_json))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vpsde {__version__}")
        raise typer.Exit()


_Version = Annotated[
    bool, typer.Option("--version", callback=_print_version, help="Print the version.")
]
app = typer.Typer(
    epilog="Exit status: 0 pass, 1 fail, 2 bad input, 3 inconclusive, 4 vpsde itself failed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in _FUNCTIONS:
    app.command()(_command)


@app.callback(result_callback=_run)
def _vpsde(version: _Version = False) -> None:
    """Simulate the variance-preserving SDE, and verify it against its exact law."""


def main() -> None:
    stop_on_signals()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        app(prog_name="vpsde")
    finally:
        gc.freeze()  # Or Python would scan them all once more as it exits.
