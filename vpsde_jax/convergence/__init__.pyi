from ._bias import seconds as seconds
from ._bias import steps_needed as steps_needed
from ._sampler import sampler as sampler
from ._solver import exact as exact
from ._solver import sampled as sampled
from ._study import Study as Study
