"""Standard normals that are a pure function of a key, a coordinate and the number of the draw.

So no generator has a state. Any path can be run alone, in any order and on any device, and a
derivative can draw its noise again in place of storing it. Start at `source.py`.

- `source.py`: which normal belongs to which key, coordinate and draw, and which key to which path.
- `generators.py`: counters to random words (Philox, Threefry), and words to normals (Box-Muller).
"""
