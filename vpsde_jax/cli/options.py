"""The options that commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

_SCHEDULE_HELP = (
    "linear, scaled-linear, cosine, sigmoid, ddpm, ve, edm or rectified-flow, with optional "
    "parameters as in linear:0.1,20 or cosine:s=0.01; a diffusers config or model folder; betas in "
    ".npy or text; or alphas-cumprod:FILE. betas:FILE insists that an unusual file holds betas. "
    "sub-vp and unscaled wrap linear, or another as in unscaled:ddpm."
)

Schedule = Annotated[str | None, Option("--schedule", help=_SCHEDULE_HELP, show_default="linear")]
X0 = Annotated[
    str | None, Option("--x0", help="The start: numbers such as 1,-0.5, or a .npy or text file.")
]
Times = Annotated[
    str | None,
    Option(
        "--ts",
        help="Save times: numbers such as 0.1,0.5,1, or a file.",
        show_default="from the schedule",
    ),
]
DEFAULT_PATHS = 65_536
Paths = Annotated[int | None, Option(help="How many paths.", show_default=str(DEFAULT_PATHS))]
Steps = Annotated[int | None, Option(help="How many steps.", show_default="1000")]
Spacing = Annotated[str, Option(help="Of the steps: uniform, quadratic, log-snr or karras.")]
Solver = Annotated[
    str | None, Option(help="A diffrax solver, such as euler, heun or shark, or exact.")
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The seed of the key.")]
Tolerance = Annotated[float, Option(help="The error allowed in the mean and the std, in σ.")]
FalseAlarm = Annotated[float, Option(help="How often correct samples may fail.")]
Float64 = Annotated[bool, Option("--float64", help="Simulate in float64.")]
Json = Annotated[bool, Option("--json", help="Print strict JSON and nothing else.")]
Plot = Annotated[Path | None, Option(help="Draw a figure in this file: .png, .svg or .pdf.")]
