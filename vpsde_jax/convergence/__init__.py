"""How fast the errors of a solver or a sampler fall with the number of steps."""

import lazy_loader

# The public names are listed in __init__.pyi. A study of a NumPy sampler then imports no diffrax.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
