"""Schedules: the linear processes dx = -½β(t)x dt + g(t) dw, and grids of times on them.

A schedule gives γ = ½∫β and σ at any time, and the affine map between any two times. The rest of
the package asks nothing else of a process. Start at `base.py`.

    base.py                 The interface `Schedule`, and the formulas that all processes share
    processes.py            The named schedules, from `Linear` to `FromAlphaSigma`
    discrete.py             A DDPM table as a schedule
    user_functions.py       Formulas from a user's functions, and the check on those functions
    quadrature.py           Gauss rules, and their mesh
    time_grid.py            Grids of steps, and default times at which to look
    diffusers_classes.py    What each scheduler class of diffusers reads, as data
    diffusers_config.py     `from_diffusers`, which turns a config into a schedule
"""
