"""The table of moments in a report."""

import math

import numpy as np

from ..._core.formatting import Row
from .evidence import Evidence
from .law import Law
from .scores import variance_z


def moment_rows(evidence: Evidence, exact: Law) -> list[Row]:
    """At each time, the mean and the variance in the coordinate where each is furthest off."""
    law, moments = evidence.law, evidence.moments
    means = law.mean + moments.mean * law.scale
    variances = moments.variance * law.scale**2
    freedom = max(moments.count - 1, 1)

    def z_scores(reference: Law) -> np.ndarray:
        mean_z = (means - reference.mean) / reference.scale * math.sqrt(moments.count)
        scores = np.stack([mean_z, variance_z(variances / reference.scale**2, freedom)])
        return np.where(reference.std[:, None] > 0, scores, np.nan).round(2)

    z = z_scores(law)
    direct_z, bias = (z, z) if law is exact else (z_scores(exact), law.bias(exact).round(4))
    unused = {"scheme", "bias", "closed_form_z"} if law is exact else set()
    if not law.shape:
        unused.add("coordinate")
    rows = []
    for time, t in enumerate(law.times):
        for kind, (quantity, observed) in enumerate({"mean": means, "variance": variances}.items()):
            flat = int(np.nan_to_num(np.abs(z[kind, time])).argmax())
            closed, scheme = (
                each.std[time] ** 2 if kind else each.mean[time, flat] for each in (exact, law)
            )
            row = {
                "t": t,
                "quantity": quantity,
                "coordinate": law.coordinate(flat),
                "closed_form": closed,
                "scheme": scheme,
                "observed": observed[time, flat],
                "z": z[kind, time, flat],
                "bias": bias[kind, time, flat],
                "closed_form_z": direct_z[kind, time, flat],
            }
            rows.append({name: value for name, value in row.items() if name not in unused})
    return rows
