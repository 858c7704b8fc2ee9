"""Judging a user's linear formula from its coefficients, with no sampling.

A formula such as `add_noise` multiplies each array by a factor that depends on t, and adds them.
So calling it on arrays of ones and zeros gives those factors, at every time. They must be the
schedule's, to float32 rounding. If they are not, they are compared with those of known mistakes.

Start at `formula`, in verdict.py. In the order of the work:

- levels.py: a schedule's α, σ and related values, and how far rounding may move each.
- quantities.py: what a formula may take and return, and the factors that it should have.
- probe.py: calls the user's function, to find the factors that it does have.
- diagnosis.py: the known mistakes, and the search for one that gives those factors.
- verdict.py: the public functions, and their reports.
"""
