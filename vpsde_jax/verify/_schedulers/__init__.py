"""Auditing a diffusers scheduler. Nothing else in the package imports torch or diffusers."""
