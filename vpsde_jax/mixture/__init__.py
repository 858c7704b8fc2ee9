"""Gaussian mixtures: data whose noised law, and so whose score, is known exactly."""
