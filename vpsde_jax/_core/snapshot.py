"""A user's function as it is now: its operations, and the numbers that they read.

`jit` knows a function by its identity. So it misses a global that has changed, and compiles again
for every fresh lambda. A snapshot is traced anew for each call, and is known by its operations.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .compiling import UserCode, is_tracing
from .jaxprs import describe

_KEPT = 64  # Programs. It is more than any function keeps compilations of.


class Snapshot(UserCode):
    """Callable on arrays like those it was traced with. New numbers do not make a new pytree."""

    jaxpr: Any = eqx.field(static=True)  # The same object for equal programs.
    constants: list[Any]

    @classmethod
    def of(cls, function: Callable[..., jax.Array], *examples: Any) -> "Snapshot":
        """`function` returns one array."""
        traced = _trace(function, examples)
        jaxpr = traced.jaxpr
        variables, constants = list(jaxpr.constvars), list(map(_own_copy, traced.consts))

        def as_variable(atom: Any) -> Any:
            if not hasattr(atom, "val") or atom.aval.dtype.kind != "f":
                return atom
            variables.append(core.Var(atom.aval))
            constants.append(np.array(atom.val, atom.aval.dtype))
            return variables[-1]

        equations = [eqn.replace(invars=list(map(as_variable, eqn.invars))) for eqn in jaxpr.eqns]
        results = list(map(as_variable, jaxpr.outvars))
        jaxpr = jaxpr.replace(
            constvars=[], invars=[*variables, *jaxpr.invars], eqns=equations, outvars=results
        )
        return cls(_shared(jaxpr), constants)

    def __call__(self, *args: jax.Array) -> jax.Array:
        inputs = [
            jnp.asarray(value, variable.aval.dtype) if eqx.is_inexact_array(value) else value
            for value, variable in zip((*self.constants, *args), self.jaxpr.invars, strict=True)
        ]
        return jnp.asarray(jax.core.eval_jaxpr(self.jaxpr, (), *inputs)[0])


def fingerprint(function: Callable[..., Any], *examples: Any) -> Hashable:
    """A value that changes whenever the function's operations or numbers do."""
    return describe(_trace(function, examples))


def _shared(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Any earlier jaxpr with the same operations, so that its compilations serve."""
    operations = describe(jaxpr)
    slot = _slot_for(operations)
    # A caller's grad or vmap would run the earlier one's rules, which may have changed since.
    if not slot or (is_tracing() and describe(slot[0].replace()) != operations):
        slot[:] = [jaxpr]
    return slot[0]


@functools.lru_cache(_KEPT)
def _slot_for(operations: Hashable) -> list[core.Jaxpr]:
    return []


def _trace(function: Callable[..., Any], examples: tuple[Any, ...]) -> core.ClosedJaxpr:
    # A new lambda is in none of JAX's caches.
    return jax.make_jaxpr(lambda *args: function(*args))(*examples)


def _own_copy(constant: Any) -> Any:
    """The user may change a NumPy array while a computation is still reading it."""
    return constant if isinstance(constant, jax.Array) else np.array(constant)
