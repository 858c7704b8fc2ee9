"""How fast the errors of a solver or a sampler fall with the number of steps."""

# A solver's steps and the true solution's are both linear in the same normals, so its errors are
# sums over two tables, and need no sampling. Start at `_run_study` in _solver.py.
#
# - _solver.py: `exact` and `sampled`, the studies of a solver of the forward SDE.
# - _coupling.py: the two tables, on one Brownian motion.
# - _sampler.py: `sampler`, the study of a user's sampler.
# - _study.py: `Study`, which both return, and the one estimator of an order.
# - _bias.py: what accuracy costs, in steps (`steps_needed`) and in time (`seconds`).

# A study of a NumPy sampler then imports no diffrax.
lazy from ._bias import seconds, steps_needed
lazy from ._sampler import sampler
lazy from ._solver import exact, sampled
lazy from ._study import Study

__all__ = ["Study", "exact", "sampled", "sampler", "seconds", "steps_needed"]
