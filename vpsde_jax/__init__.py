"""Simulate dx = -½β(t)x dt + √β(t) dw, compute its exact law, and verify that they agree."""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in __init__.pyi. Loading them lazily keeps JAX out of `vpsde --help`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
