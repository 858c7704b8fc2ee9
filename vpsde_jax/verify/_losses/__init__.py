"""Judging a whole training step, by putting a stand-in in the network's place.

The stand-in knows x₀, so it knows the noise in what it is shown, and the true target. Each
question is answered by choosing x₀ and the stand-in's output. Start at `verdict`.

- `stand_in`: runs the loss, in any framework.
- `draws`: which times are drawn, and is x_t the marginal of the time that is named?
- `weights`: how much does the loss rise when one example's output is moved far off?
- `target`: at which output does it vanish?
- `weightings`: which known weighting, or known mistake, gives those weights?
"""
