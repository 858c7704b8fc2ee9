from ._bias import steps_needed as steps_needed
from ._isometry import exact as exact
from ._monte_carlo import sampled as sampled
from ._sampler import sampler as sampler
from ._study import Study as Study
from ._timing import seconds as seconds
