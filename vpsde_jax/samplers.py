"""Reference samplers for any process, in the form that `verify.sampler` takes.

A count of steps means equal ones in t, at whole entries of a table. Where α stays 1 and σ is not
already geometric, as on `EDM`, it means Karras's grid.
"""

from ._samplers.references import ddim, dpmpp_2m, euler_maruyama, heun

__all__ = ["ddim", "dpmpp_2m", "euler_maruyama", "heun"]
