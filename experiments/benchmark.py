"""Time vpsde_jax beside its peers, and print the tables that docs/performance.md quotes.

Usage: python experiments/benchmark.py [SECTION ...] [--scale FRACTION]
"""

import argparse
import platform

import jax
from benchmarks import calls, kernel

SECTIONS = {
    section.__name__: section
    for section in (
        *(kernel.headline, kernel.first_call, kernel.sizes, kernel.overhead, kernel.transforms),
        *(kernel.solvers, kernel.schedules),
        *(calls.forward, calls.reverse, calls.verdicts, calls.commands),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on every path count")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section is named {unknown.pop()}")
    print(f"{jax.devices()[0].device_kind}, {platform.machine()}, JAX {jax.__version__}")
    for name in arguments.sections or SECTIONS:
        print(f"\n{name}: {SECTIONS[name].__doc__}\n")
        SECTIONS[name](arguments.scale)
