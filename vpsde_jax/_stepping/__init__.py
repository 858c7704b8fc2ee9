"""Solvers on a grid: their table of steps, its law, and one path through diffrax."""
