"""Importing this, before JAX starts, makes XLA compile for the CPU with less effort.

Most tests compile for seconds and run for milliseconds. The kernel of a large job is left alone.
"""

import contextlib
import os

import jax

FULL_EFFORT = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
_flags = "--xla_cpu_parallel_codegen_split_count=1"

# Test workers share one GPU, if there is one.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# XLA reads its flags once. Left in place, they would make each command test them in a new process.
if "XLA_FLAGS" not in os.environ:
    os.environ["XLA_FLAGS"] = _flags
    jax.devices()
    del os.environ["XLA_FLAGS"]
jax.config.update("jax_disable_most_optimizations", True)


@contextlib.contextmanager
def optimised():
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", True)


def _jit(*args, plain_jit=jax.jit, **options):
    # Only `compiled_kernel` brings options of its own. `_plan_and_run` is its short run.
    if options.get("compiler_options") and getattr(args[0], "__name__", "") != "_plan_and_run":
        options["compiler_options"] = FULL_EFFORT | options["compiler_options"]
    return plain_jit(*args, **options)


jax.jit = _jit
