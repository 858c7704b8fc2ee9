"""The run that `vpsde verify` and `vpsde simulate` share."""

import dataclasses
import functools
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import numpy as np

import vpsde_jax as vp

from .._core.inputs import MAX_PATHS, as_count, float_dtype
from .._core.memory import require_host_memory
from .._kernel.simulate import prepare, run_plan
from .._schedules.time_grid import Spacing
from .._stepping.scheme import DEFAULT_ACCURACY, DEFAULT_STEPS
from .._stepping.solvers import Solver
from ..verify._moments import DEFAULT_X0, default_euler_is_within
from . import output
from .number_files import read_data_set
from .options import DEFAULT_PATHS
from .parsing import (
    files_read,
    parse_array,
    parse_schedule,
    parse_solver,
    parse_spacing,
    parse_times,
    spaced_steps,
    typed_steps,
)

_PLOTTED_PATHS = 65_536
_PLOTTED_TIMES = 250
# Beside its output, the kernel holds the means and copies of the path that it is stepping.
_WORKING_PATHS = 4


@dataclasses.dataclass(frozen=True)
class Simulation:
    schedule: vp.Schedule
    x0: np.ndarray
    ts: np.ndarray
    # None for one path from each row of x0.
    paths: int | None
    steps: int
    spacing: Spacing
    solver: Solver
    seed: int
    # The schedule as it was typed, since a table's repr cannot rebuild it.
    source: str | None
    files: list[Path]

    @classmethod
    def parse(
        cls,
        schedule: str | None,
        x0: str | None,
        ts: str | None,
        paths: int | None,
        steps: int | None,
        spacing: str,
        solver: str | None,
        seed: int,
    ) -> "Simulation":
        parsed = parse_schedule(schedule)
        start = np.array(DEFAULT_X0) if x0 is None else parse_array(x0, "--x0").astype(float)
        times = vp.default_times(parsed) if ts is None else parse_times(ts)
        paths = DEFAULT_PATHS if paths is None else paths
        files = files_read([schedule], [x0, ts])
        return cls(
            parsed,
            start,
            times,
            paths,
            DEFAULT_STEPS if steps is None else steps,
            parse_spacing(spacing),
            parse_solver("euler" if solver is None else solver),
            seed,
            schedule,
            files,
        )

    def from_rows_of(self, path: Path) -> "Simulation":
        data = read_data_set(path)
        if not data.ndim or not data.size:
            raise ValueError(f"{path} has shape {data.shape}. --data needs one start in each row.")
        return dataclasses.replace(
            self, x0=data.astype(float), paths=None, files=[*self.files, path]
        )

    def made_accurate(self) -> "Simulation":
        """The library's default, but held to the mean too, since `check` judges that."""
        if default_euler_is_within(self.schedule, self.x0, self.ts, DEFAULT_ACCURACY):
            return self
        return dataclasses.replace(self, solver=vp.Exact())

    @functools.cached_property
    def grid(self) -> int | np.ndarray:
        return spaced_steps(self.schedule, self.steps, self.spacing, self.ts)

    @property
    def typed_settings(self) -> dict[str, Any]:
        """What the library sees only as a key and a grid."""
        return {"seed": self.seed} | typed_steps(self.steps, self.spacing)

    @property
    def options(self) -> dict[str, Any]:
        return {
            "key": jax.random.key(self.seed),
            "paths": self.paths,
            "steps": self.grid,
            "solver": self.solver,
        }

    def require_room_for_paths(self) -> None:
        """The paths are written from the host's memory, whichever device makes them."""
        if self.paths is None:
            paths, state, fewer = len(self.x0), self.x0[0], "rows"
            # The noise is made first, and each row's share is added to it in a second array.
            held = 2 * paths + _WORKING_PATHS
        else:
            paths, state, fewer = as_count(self.paths, "paths", MAX_PATHS), self.x0, "--paths"
            held = paths + _WORKING_PATHS
        require_host_memory(
            f"Keeping {paths:,} paths of shape {(self.ts.size, *state.shape)}",
            held * self.ts.size * state.size * float_dtype(self.x0).itemsize,
            f"Use fewer {fewer} or --ts, or `vpsde verify`, which keeps no paths.",
        )

    def draw(self, axes: list[Any], path: Path) -> None:
        """Plot a smaller run of the first coordinate that is saved at many times."""
        ts, from_rows = self._plotted_times(), self.paths is None
        paths = min(self.paths or len(self.x0), _PLOTTED_PATHS)
        x0 = self.x0[:paths].reshape(paths, -1)[:, 0] if from_rows else self.x0.flat[0]
        plan = prepare(
            self.schedule, x0, ts, self.grid, self.solver, from_rows=from_rows, stable_only=False
        )
        samples = run_plan(plan, jax.random.key(self.seed), paths)
        vp.plot.paths(samples, self.schedule, x0, ts, axes[0])
        vp.plot.moments(samples, self.schedule, x0, ts, axes[1])
        output.save_figure(axes, path)

    def _plotted_times(self) -> np.ndarray:
        """Evenly spread, and on the grid, since a save between its times would split a step."""
        if isinstance(self.grid, int):
            nodes = np.unique(np.linspace(0, self.steps, _PLOTTED_TIMES + 1).round())
            return nodes / self.steps * self.ts[-1]
        even = np.linspace(0, self.grid[-1], _PLOTTED_TIMES + 1)
        return np.unique(self.grid[np.searchsorted(self.grid, even)])


def precision(float64: bool) -> AbstractContextManager[Any]:
    """`--float64` turns float64 on, and its absence leaves JAX's own setting."""
    return jax.enable_x64(float64 or jax.config.values["jax_enable_x64"])
