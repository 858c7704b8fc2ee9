"""Draw every figure in the docs.

Usage: python experiments/figures.py [FOLDER] [--small]
"""

import argparse
from pathlib import Path

import best_grid
import breakdown
import error_against_calls
import error_against_time
import euler_maruyama
import objectives
import orders
import product_to_integral
import reverse_time
import sampler_trace
import variance_preserved

EXPERIMENTS = (
    euler_maruyama,
    variance_preserved,
    orders,
    error_against_time,
    product_to_integral,
    breakdown,
    reverse_time,
    sampler_trace,
    error_against_calls,
    best_grid,
    objectives,
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path(__file__).parents[1] / "docs/figures"
    )
    parser.add_argument("--small", action="store_true", help="small sizes, to see that all runs")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    for experiment in EXPERIMENTS:
        path = arguments.folder / f"{experiment.__name__}.png"
        experiment.draw(arguments.small)[0].figure.savefig(path, dpi=100)
        print(f"Wrote {path}")
