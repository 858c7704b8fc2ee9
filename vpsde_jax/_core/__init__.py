"""What every other folder uses. Nothing here knows of a schedule or a solver.

Start at `affine.py`, the one form of every law in the package.

- `affine.py`: the map x ↦ factor·x + shift + N(0, variance), composed and reversed.
- `inputs.py`: checks and conversions of a public function's arguments.
- `numerics.py`: idioms that stay accurate and differentiable at their edges.
- `compiling.py`: `compiled`, the `jit` that a public function calls once its input is checked.
- `snapshot.py`: a user's function as it is now, so that `compiled` is never out of date.
- `meshes.py`: running inside a caller's mesh or `shard_map`.
- `workarounds.py`: all that is done only because of JAX, XLA or diffrax.
- `memory.py`: refusing work that would not fit.
- `files.py`: reading NumPy's files in bounded memory, and naming other formats.
- `formatting.py`: results as text and as JSON.
"""
