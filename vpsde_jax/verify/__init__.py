"""Whether a simulation, a set of samples, a noising function or a sampler follows the exact law."""

import lazy_loader

# The public names are listed in __init__.pyi. Most verdicts need no diffrax, which is slow to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
