"""How often `verify.samples` fails correct samples, and how often it catches its stated errors.

Usage: python experiments/calibration.py [SEEDS]
"""

import math
import sys

import numpy as np

import vpsde_jax as vp

SCHEDULE, TIME, TOLERANCE = vp.Linear(), 0.3, 0.05
GAMMA = 0.05 * TIME + 4.975 * TIME**2
SIZES = [(20, (1,)), (65_536, (1,)), (500, (192,)), (8, (3, 48, 48)), (100, (3, 32, 32))]
MODES = {"scheme": {"solver": vp.Exact(), "steps": 1}, "closed form": {}}


def verdict(seed, paths, shape, mode, shift=0.0, stretch=0.0, **options):
    x0 = np.linspace(1, -1, math.prod(shape)).reshape(shape)
    noise = np.random.default_rng([seed, paths, x0.size]).standard_normal((paths, 1, *shape))
    samples = np.exp(-GAMMA) * x0 + np.sqrt(-np.expm1(-2 * GAMMA)) * (shift + (1 + stretch) * noise)
    return vp.verify.samples(
        samples.astype(np.float32), SCHEDULE, x0, [TIME], **MODES[mode], **options
    )


def false_alarms(seeds, paths, shape, mode):
    # The hardest correct samples for the closed form lie on the edge of the tolerance.
    edge = TOLERANCE if mode == "closed form" else 0
    failing, rates = range(seeds), []
    for rate in (0.05, 0.01):
        # Only a seed that fails at the higher rate can fail at the lower.
        failing = [
            s
            for s in failing
            if verdict(s, paths, shape, mode, edge, edge, false_alarm=rate).verdict == "fail"
        ]
        rates.append(f"{len(failing) / seeds:.4f}")
    return rates


def power(seeds, paths, shape, mode):
    stated = verdict(0, paths, shape, mode).detectable
    errors = [
        {"shift": stated["mean"]},
        {"stretch": stated["std"]},
        {"stretch": -min(stated["std"], 1)},
    ]
    caught = [
        np.mean([verdict(s, paths, shape, mode, **error).verdict == "fail" for s in range(seeds)])
        for error in errors
    ]
    return [
        f"{stated['mean']:.3g}σ",
        f"{caught[0]:.3f}",
        f"{stated['std']:.1%}",
        f"{caught[1]:.3f}",
        f"{caught[2]:.3f}",
    ]


def table(measure, seeds, columns):
    print(f"\n{seeds:,} seeds\n\n| Against | Paths | Shape | {' | '.join(columns)} |")
    print("|" + "---|" * (3 + len(columns)))
    for mode in MODES:
        for paths, shape in SIZES:
            cells = " | ".join(measure(seeds, paths, shape, mode))
            print(f"| {mode} | {paths:,} | {' × '.join(map(str, shape))} | {cells} |", flush=True)


if __name__ == "__main__":
    seeds = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    table(false_alarms, seeds, ["At 0.05", "At 0.01"])
    table(
        power,
        max(seeds // 5, 1),
        ["Mean error", "Caught", "Std error", "Caught, wider", "Caught, narrower"],
    )
