"""The `vpsde` command. It parses, prints and draws; the mathematics is elsewhere.

Each command has a file. It imports what needs JAX or NumPy only when it runs, so `--help` is quick.
"""

import gc
from typing import Annotated

import typer

from .. import __version__
from . import audit, check, converge, schedule, simulate, verify
from .statuses import with_exit_statuses
from .stopping import stop_on_signals

app = typer.Typer(
    help="Simulate the variance-preserving SDE, and verify it against its exact law.",
    epilog="Exit status: 0 pass, 1 fail, 2 bad input, 3 inconclusive, 4 vpsde itself failed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (
    verify.verify,
    simulate.simulate,
    check.check,
    audit.audit,
    converge.converge,
    schedule.schedule,
):
    app.command()(with_exit_statuses(_command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vpsde {__version__}")
        raise typer.Exit()


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """The options that come before a command."""


def main() -> None:
    stop_on_signals()
    # Importing JAX makes many objects that never die, and scanning them slows a short run.
    gc.set_threshold(100_000)
    try:
        app(prog_name="vpsde")
    finally:
        gc.freeze()
