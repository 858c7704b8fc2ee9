"""Auditing a diffusers scheduler. Nothing else in the package imports diffusers.

A scheduler is half of a sampler: the loop and the network are in a pipeline. So the audit supplies
a pipeline with a perfect network, and hands the whole to `verify.sampler`. The scheduler's other
methods are formulas, which are compared with the process that its config describes.

    audit.py     The verdict on each part, and on the whole. Start here.
    pipeline.py  All that is particular to diffusers: what timesteps mean, and how to drive a class.
"""
