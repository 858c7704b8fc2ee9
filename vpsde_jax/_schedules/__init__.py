"""Noise schedules: γ(t), and everything that follows from it."""
