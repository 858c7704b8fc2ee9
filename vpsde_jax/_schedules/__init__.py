"""Noise schedules: γ(t), and everything that follows from it."""

from . import subclass as subclass  # It must be ready before any user's class is defined.
