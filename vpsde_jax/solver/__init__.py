"""The SDE on diffrax: one path through `diffeqsolve`, or many through a fused kernel."""
