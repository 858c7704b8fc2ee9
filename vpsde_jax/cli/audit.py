"""`vpsde audit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import vpsde_jax as vp

from . import options as o
from . import output, statuses


def audit(
    source: Annotated[
        Path, Argument(metavar="SOURCE", help="A scheduler_config.json, or a model's folder.")
    ],
    steps: Annotated[
        str | None, Option(help="Step counts, such as 20,50.", show_default="six, from 4 to 50")
    ] = None,
    plot: o.Plot = None,
    as_json: o.Json = False,
) -> None:
    """Judge a diffusers scheduler's sampling loop and formulas. Needs torch and diffusers."""
    from ..verify._schedulers.libraries import load_scheduler
    from .parsing import parse_counts

    counts = None if steps is None else parse_counts(steps)
    axes = output.new_figure(plot, 1)
    try:
        report = vp.verify.scheduler(load_scheduler(source), steps=counts)
    except ImportError as error:
        raise ValueError(str(error)) from None
    if plot is not None:
        vp.plot.trace(report, axes[0])
        output.save_figure(axes, plot)
    statuses.finish(report, as_json)
