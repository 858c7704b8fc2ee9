"""What a diffrax solver does to the forward SDE on a grid of times.

The SDE is linear with additive noise, so one step of a usual solver is an affine Gaussian map. This
folder reads each step's coefficients off the solver's own `step`. The solver's exact law is then
their composition, and `_kernel/` runs the same table for many paths.

Start at `table.py` for the idea, and then at `make_scheme` in `scheme.py`, which calls the rest.

- `grid.py`: the times to step to, split by the save times.
- `terms.py`: the SDE as diffrax terms.
- `solvers.py`: `Exact`, which solvers can do what, and how to take one step with any of them.
- `table.py`: reading the steps' coefficients, and checking that a user's solver has any.
- `scheme.py`: the table and its law on a grid, the default steps, and `scheme_marginal`.
- `stability.py`: steps that blow up, and noise that is lost to rounding.
- `path.py`: `solve_path`.
- `loops.py`: the loops over fixed or adaptive steps, which it shares with `reverse/`.
- `brownian.py`: the noise of such a path, which is the noise that the kernel draws.
"""
