"""The trace of DDIM with a fixed stride, at a count that does not divide the table."""

from reverse_time import BETAS, ddim

import vpsde_jax as vp


def draw(small):
    report = vp.verify.sampler(ddim(fixed_stride=True), vp.Discrete(BETAS), steps=30)
    return [vp.plot.trace(report)]
