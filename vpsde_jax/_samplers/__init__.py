"""Judging anyone's sampler, from a table of its coefficients.

A usual sampler is linear in its start, in the model's x₀-predictions and in its own noise:

    state j = start[j]·x + Σᵢ weights[j, i]·prediction i + noise j

`reading` gets those numbers by running the sampler on a model whose predictions it dictates.
`table` turns them into the exact law of every state on Gaussian data. The rest asks questions of
that law. Start at `verdict`, which asks them in order:

- `faults`: is the model misused, or the start or the noise wrong?
- `method`: are the steps exact on a point (`exactness`), Euler's (`euler`), or one of the `repairs`
  away from that?
- `convergence` and `order`: is the `limit` right, and is it reached as fast as it should be?
"""
