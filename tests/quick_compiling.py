"""Importing this makes XLA compile for the CPU with less effort.

Most tests compile for seconds and run for milliseconds. The kernel of a large job is left alone, as
is all code under `as_users_compile`. XLA_FLAGS allows no exceptions, and no public setting of JAX
carries these options, so they are added on the way to XLA.
"""

from functools import partial

import jax
from jax._src.interpreters import pxla

OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
if jax.__version_info__ < (0, 11):
    # The older emitters take half the time. Later versions of XLA have dropped them.
    OPTIONS["xla_cpu_use_fusion_emitters"] = False

# It is part of jit's cache key, so neither kind of test is handed the other's code.
_quick = jax.make_user_context(True)
as_users_compile = partial(_quick, False)


def _is_kernel_of_a_large_job(module, options):
    # Only `compiled_kernel` brings options of its own.
    name = module.operation.attributes["sym_name"].value
    return bool(options.env_option_overrides) and "plan_and_run" not in name


def _options(module, *args, **kwargs):
    options = _jax_options(module, *args, **kwargs)
    quick = _quick.value and jax.default_backend() == "cpu"
    if quick and not _is_kernel_of_a_large_job(module, options):
        options.env_option_overrides = [*options.env_option_overrides, *OPTIONS.items()]
    return options


_jax_options, pxla.create_compile_options = pxla.create_compile_options, _options
