from ._likelihood import log_prob as log_prob
from ._reference import exact_flow as exact_flow
from ._solve import flow as flow
from ._solve import sample as sample
