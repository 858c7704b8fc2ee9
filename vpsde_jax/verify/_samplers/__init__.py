"""Judging a user's sampler on data whose score is exact."""
