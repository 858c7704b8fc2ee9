"""DDPM's product ∏(1 - β_k) tending to e^-∫β."""

import vpsde_jax as vp


def draw(small):
    limit = vp.Linear()
    sizes = [25, 100, 400, 1000, 4000, 16_000][: 2 if small else None]
    tables = {n: vp.ddpm.discretize(limit, n, "riemann") for n in sizes}
    curves, gaps = axes = vp.plot.subplots(2)
    vp.plot.schedules(
        {"the integral": limit} | {f"N = {n}": tables[n] for n in sizes[:2]}, "log_snr", curves
    ).set_title(f"{limit}, to t = 1", fontsize="medium")
    found = [vp.ddpm.gap(table, limit) for table in tables.values()]
    labels = {
        "absolute": "absolute",
        "relative_alpha_bar": "relative to ᾱ",
        "relative_variance": "relative to 1 - ᾱ",
    }
    for name, label in labels.items():
        gaps.loglog(sizes, [getattr(gap, name).value for gap in found], "o-", label=label)
    gaps.set(xlabel="entries, N", ylabel="largest gap")
    gaps.set_title("Its Riemann tables against the integral", fontsize="medium")
    vp.plot.legend(gaps)
    return axes
