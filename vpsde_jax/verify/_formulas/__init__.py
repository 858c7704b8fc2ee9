"""Judging a user's linear formula from its coefficients, with no sampling."""
