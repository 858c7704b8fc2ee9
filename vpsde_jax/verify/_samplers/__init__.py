"""Judging a user's sampler on data whose score is exact."""

# lazy_loader takes only names from inside `verify`.
from ..._sampler_runs.exact_model import ExactModel as ExactModel
