"""Each command's options, as they are typed. Its docstring is the command's help.

Nothing here may import JAX or NumPy. A default of None lets a command see that an option was left
out, and `show_default` then says what that means.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

DEFAULT_SCHEDULE = "linear"
DEFAULT_PATHS = 65_536
DEFAULT_SOLVERS = "euler,heun,shark"

_SCHEDULE_HELP = (
    "linear, scaled-linear, cosine, sigmoid, ddpm, ve, edm or rectified-flow, with optional "
    "parameters as in linear:0.1,20 or cosine:s=0.01; a diffusers config or model folder; betas in "
    ".npy or text; or alphas-cumprod:FILE. betas:FILE insists that an unusual file holds betas. "
    "sub-vp and unscaled wrap linear, or another as in unscaled:ddpm."
)
_Times = Annotated[str | None, Option(help="Save times: numbers such as 0.1,0.5,1, or a file.")]
_Tolerance = Annotated[float, Option(help="The error allowed in the mean and the std, in σ.")]
_FalseAlarm = Annotated[float, Option(help="How often correct samples may fail.")]
_Plot = Annotated[Path | None, Option(help="Draw a figure in this file: .png, .svg or .pdf.")]


@dataclass(kw_only=True)
class Command:
    as_json: Annotated[bool, Option("--json", help="Print strict JSON and nothing else.")] = False


@dataclass(kw_only=True)
class _Solve(Command):
    """What every command that runs a solver takes."""

    schedule: Annotated[str, Option(help=_SCHEDULE_HELP)] = DEFAULT_SCHEDULE
    x0: Annotated[str | None, Option(help="The start: numbers such as 1,-0.5, or a file.")] = None
    spacing: Annotated[str, Option(help="uniform, quadratic, log-snr or karras steps.")] = "uniform"
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="The seed of the key.")] = 0
    plot: _Plot = None


@dataclass(kw_only=True)
class Run(_Solve):
    """One simulation, which `verify` judges and `simulate` stores."""

    ts: _Times = None
    paths: Annotated[int | None, Option(help="How many paths.", show_default="65,536")] = None
    steps: Annotated[int | None, Option(help="How many steps.", show_default="1000")] = None
    solver: Annotated[str | None, Option(help="Such as euler, heun, shark or exact.")] = None
    float64: Annotated[bool, Option("--float64", help="Simulate in float64.")] = False


@dataclass(kw_only=True)
class Verify(Run):
    """Simulate the SDE and judge its moments against the closed form.

    The solver is Euler unless you give another.
    """

    tolerance: _Tolerance = 0.05
    false_alarm: _FalseAlarm = 1e-6


@dataclass(kw_only=True)
class Simulate(Run):
    """Simulate paths and write them to a .npz file.

    With no --steps, --spacing or --solver, it uses Euler if that is accurate, and otherwise exact.
    """

    data: Annotated[Path | None, Option(help="Start one path from each row of this file.")] = None
    output: Annotated[Path, Option("--output", "--out", "-o", help="The file.")] = Path("paths.npz")
    force: Annotated[bool, Option("--force", help="Replace the output if it exists.")] = False


@dataclass(kw_only=True)
class Converge(_Solve):
    """Strong and weak errors of solvers, and their orders."""

    solvers: Annotated[
        list[str] | None,
        Option("--solver", "--solvers", help="One or several.", show_default=DEFAULT_SOLVERS),
    ] = None
    steps: Annotated[str, Option(help="Step counts.")] = "16,32,64,128,256,512,1024"
    t: Annotated[float | None, Option(help="The end time.", show_default="the last usable")] = None
    paths: Annotated[int | None, Option(help="Sample this many, in place of exact errors.")] = None
    csv: Annotated[Path | None, Option(help="Write the table to this CSV file.")] = None


@dataclass(kw_only=True)
class Check(Command):
    """Judge anyone's samples. A file from `vpsde simulate` needs no options.

    What you leave out is read from the file, or else is the linear schedule and equal Euler steps.
    """

    file: Annotated[Path, Argument(help="Samples of shape (paths, times, ...), in .npy or .npz.")]
    schedule: Annotated[str | None, Option(help=_SCHEDULE_HELP)] = None
    x0: Annotated[str | None, Option(help="The start, or a file with a row for each path.")] = None
    ts: _Times = None
    trajectories: Annotated[bool, Option("--trajectories", help="Each row is one path.")] = False
    steps: Annotated[int | None, Option(help="Judge against a scheme of this many steps.")] = None
    spacing: Annotated[str | None, Option(help="That scheme's spacing.")] = None
    solver: Annotated[str | None, Option(help="That scheme's solver.")] = None
    tolerance: _Tolerance = 0.05
    false_alarm: _FalseAlarm = 1e-6


@dataclass(kw_only=True)
class Audit(Command):
    """Judge a diffusers scheduler's sampling loop and formulas. Needs torch and diffusers."""

    source: Annotated[Path, Argument(help="A scheduler_config.json, or a model's folder.")]
    steps: Annotated[str | None, Option(help="Such as 20,50.", show_default="six, 4 to 50")] = None
    plot: _Plot = None


@dataclass(kw_only=True)
class Schedule(Command):
    """Print a schedule's β, γ, α, ᾱ, σ, log-SNR and g, or compare two."""

    schedule: Annotated[str, Option(help=_SCHEDULE_HELP)] = DEFAULT_SCHEDULE
    compare: Annotated[str | None, Option(help="A second schedule, in the same form.")] = None
    ts: _Times = None
    plot: _Plot = None
