"""A user's function as it is now: its operations, and the numbers that they read.

`jit` knows a function by its identity. So it misses a global that has changed, and compiles again
for every fresh lambda. A snapshot is traced anew for each call, and is known by its operations.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .compiling import UserCode


@dataclasses.dataclass(frozen=True)
class _Program:
    operations: Hashable
    jaxpr: core.Jaxpr = dataclasses.field(compare=False, repr=False)


class Snapshot(UserCode):
    """Callable on arrays like those it was traced with. New numbers do not make a new pytree."""

    program: _Program = eqx.field(static=True)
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
        return cls(_Program(_describe(jaxpr), jaxpr), constants)

    def __call__(self, *args: jax.Array) -> jax.Array:
        jaxpr: Any = self.program.jaxpr
        inputs = [
            jnp.asarray(value, variable.aval.dtype) if eqx.is_inexact_array(value) else value
            for value, variable in zip((*self.constants, *args), jaxpr.invars, strict=True)
        ]
        return jnp.asarray(jax.core.eval_jaxpr(jaxpr, (), *inputs)[0])


def fingerprint(function: Callable[..., Any], *examples: Any) -> Hashable:
    """A value that changes whenever the function's operations or numbers do."""
    return _describe(_trace(function, examples))


def _trace(function: Callable[..., Any], examples: tuple[Any, ...]) -> core.ClosedJaxpr:
    # A new lambda is in none of JAX's caches.
    return jax.make_jaxpr(lambda *args: function(*args))(*examples)


def _own_copy(constant: Any) -> Any:
    """The user may change a NumPy array while a computation is still reading it."""
    return constant if isinstance(constant, jax.Array) else np.array(constant)


def _describe(part: Any) -> Hashable:
    """A jaxpr or an operation's parameter, as a value that is equal for equal ones."""
    if isinstance(part, core.ClosedJaxpr):
        return _describe_operations(part.jaxpr), _describe(list(part.consts))
    if isinstance(part, core.Jaxpr):
        return _describe_operations(part)
    if isinstance(part, tuple | list):
        return tuple(map(_describe, part))
    if isinstance(part, dict):
        return _describe(list(part.items()))
    if isinstance(part, jax.core.Tracer):
        return object()  # Its value is unknown, so it equals nothing.
    if isinstance(part, jax.Array) and jnp.issubdtype(part.dtype, jax.dtypes.prng_key):
        return _describe(jax.random.key_data(part))
    if hasattr(part, "__array__") and not isinstance(part, type):
        array = np.asarray(part)
        return array.dtype, array.shape, array.tobytes()
    return part if isinstance(part, Hashable) else object()


def _describe_operations(jaxpr: core.Jaxpr) -> Hashable:
    numbers: dict[core.Var, int] = {}

    def define(variables: Any) -> Hashable:
        for variable in variables:
            numbers[variable] = len(numbers)
        return tuple(variable.aval for variable in variables)

    def read(atoms: Any) -> Hashable:
        return tuple(
            _describe(np.asarray(atom.val)) if isinstance(atom, core.Literal) else numbers[atom]
            for atom in atoms
        )

    inputs = define([*jaxpr.constvars, *jaxpr.invars])
    operations = tuple(
        (eqn.primitive, read(eqn.invars), _describe_parameters(eqn), define(eqn.outvars))
        for eqn in jaxpr.eqns
    )
    return inputs, operations, read(jaxpr.outvars)


def _describe_parameters(equation: core.JaxprEqn) -> Hashable:
    if not equation.primitive.name.startswith(("custom_jvp", "custom_vjp", "custom_vmap")):
        return _describe(equation.params)
    # The rules of a custom derivative are wrapped anew in each trace. Where it is defined will do.
    return tuple(
        (_describe(value), value.jaxpr.debug_info.func_src_info)
        for value in equation.params.values()
        if isinstance(value, core.ClosedJaxpr)
    )
