"""Exact laws, against which everything else is judged.

A schedule gives the affine map between two times. That map takes a point to a Gaussian, and a
mixture of Gaussians to another mixture. Start at `closed_form.py`.

    closed_form.py    `Gaussian`, and the laws that start from a point
    mixture.py        `Mixture`: its interface, and the checks on its parameters
    components.py     A mixture's density, score and ideal denoiser
    moments.py        The means and variances of samples, to compare with a law
"""
