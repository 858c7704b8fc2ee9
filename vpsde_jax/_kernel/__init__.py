"""Many paths at once.

Every solver of this SDE is a table of numbers (`_stepping/table.py`), so one loop runs them all:
x += growth·x + noise·z, with the normal z drawn on the spot. Start at `simulate.py`.

- `simulate.py`: checks the input, makes the table, and runs it on one device or several.
- `loop.py`: the loop itself, over one tile of paths after another.
- `threads.py`: a direct call on a CPU, whose tiles are launched from the host.
- `tuning.py`: the size of a tile, and how far the loop is unrolled.
- `sensitivity.py`: the derivatives of the paths, in both modes.
- `moments.py`: means and variances of more paths than memory holds.
"""
