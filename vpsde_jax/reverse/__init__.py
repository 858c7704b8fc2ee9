"""The process in reverse time, for any score function: samples, the flow and log-densities."""

# The score ∇ log p_t(x) turns the forward SDE into a reverse SDE and an ODE with the same
# marginals. A caller who names a solver or steps gets exactly that scheme, in t. One who does not
# gets methods that read only α and σ, and so suit every process. Start at `_run` in _solve.py.
#
# - _solve.py: `sample` and `flow`, the checks on their input, and a caller's own scheme.
# - _defaults.py: the default flow, in the angle θ = arctan(σ/α), and the default ancestral steps.
# - _likelihood.py: `log_prob`, which adds up the divergence along the default flow.
# - _reference.py: `exact_flow`, a mixture's true flow, against which samplers are judged.

# A study of a NumPy sampler then imports no diffrax.
lazy from ._likelihood import log_prob
lazy from ._reference import exact_flow
lazy from ._solve import flow, sample

__all__ = ["exact_flow", "flow", "log_prob", "sample"]
