"""How often `verify.sampler` does not pass a correct sampler with unseeded noise.

Usage: python experiments/sampler_false_alarms.py [RUNS]
"""

import sys
from functools import partial

import numpy as np

import vpsde_jax as vp

TABLES = {
    "DDPM's": vp.Discrete(np.linspace(1e-4, 0.02, 1000)),
    "Stable Diffusion's": vp.Discrete(np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2),
    "LDM's": vp.Discrete(np.linspace(0.0015**0.5, 0.0195**0.5, 1000) ** 2),
    "Cosine": vp.from_diffusers(
        {"_class_name": "DDPMScheduler", "beta_schedule": "squaredcos_cap_v2"}
    ),
}
SAMPLERS = {
    "DDPM": partial(vp.samplers.ddim, eta=1.0),
    "Euler–Maruyama": vp.samplers.euler_maruyama,
}

if __name__ == "__main__":
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    print("| Sampler | Table | Runs | Fail | Inconclusive |\n|---|---|---|---|---|")
    for name, sample in SAMPLERS.items():
        for label, table in TABLES.items():
            # `paths` sizes only the report's rows, which the verdict does not rest on.
            found = [vp.verify.sampler(sample, table, paths=64).verdict for _ in range(runs)]
            counts = f"{found.count('fail')} | {found.count('inconclusive')}"
            print(f"| {name} | {label} | {runs} | {counts} |", flush=True)
