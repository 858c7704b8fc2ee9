"""A jaxpr as a value that is equal for equal programs."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# The custom derivatives of these packages read nothing that changes.
_FIXED_RULES = (str(Path(jax.__file__).parent), str(Path(__file__).parents[1]))
_WRAPPERS = "custom_derivatives"  # But those that JAX wraps around a user's may.


def describe(part: Any, with_rules: bool = True) -> Hashable:
    """A jaxpr, or any parameter of an operation. What cannot be compared equals nothing."""
    if isinstance(part, core.ClosedJaxpr):
        return _describe_operations(part.jaxpr, with_rules), describe(list(part.consts))
    if isinstance(part, core.Jaxpr):
        return _describe_operations(part, with_rules)
    if isinstance(part, dict):
        part = list(part.items())
    if isinstance(part, tuple | list):
        return tuple(describe(item, with_rules) for item in part)
    if isinstance(part, jax.core.Tracer):
        return object()
    if isinstance(part, jax.Array) and jnp.issubdtype(part.dtype, jax.dtypes.prng_key):
        part = jax.random.key_data(part)
    if hasattr(part, "__array__") and not isinstance(part, type):
        array = np.asarray(part)
        return array.dtype, array.shape, array.tobytes()
    return part if isinstance(part, Hashable) else object()


def _describe_operations(jaxpr: core.Jaxpr, with_rules: bool) -> Hashable:
    numbers: dict[core.Var, int] = {}

    def define(variables: Any) -> Hashable:
        for variable in variables:
            numbers[variable] = len(numbers)
        return tuple(variable.aval for variable in variables)

    def read(atoms: Any) -> Hashable:
        return tuple(
            describe(np.asarray(atom.val)) if isinstance(atom, core.Literal) else numbers[atom]
            for atom in atoms
        )

    inputs = define([*jaxpr.constvars, *jaxpr.invars])
    operations = tuple(
        (eqn.primitive, read(eqn.invars), _describe_call(eqn, with_rules), define(eqn.outvars))
        for eqn in jaxpr.eqns
    )
    return inputs, operations, read(jaxpr.outvars)


def _describe_call(equation: core.JaxprEqn, with_rules: bool) -> Hashable:
    name, parameters = equation.primitive.name, equation.params
    if not name.startswith(("custom_jvp", "custom_vjp", "custom_vmap")):
        return describe(parameters, with_rules)
    # The rules are functions that are wrapped anew in each trace, so they never compare equal.
    body = next(value for value in parameters.values() if isinstance(value, core.ClosedJaxpr))
    source = body.jaxpr.debug_info.func_src_info
    fixed = any(folder in source for folder in _FIXED_RULES) and _WRAPPERS not in source
    if fixed or not with_rules or name.startswith("custom_vmap"):
        return describe(body, with_rules), source
    return describe(body), source, _describe_derivative(equation, body.jaxpr)


def _describe_derivative(equation: Any, like: core.Jaxpr) -> Hashable:
    """What the operation's rule does now. Rules call their own function, so this goes no deeper."""
    variables = [core.Var(atom.aval) for atom in equation.invars]
    results = [core.Var(atom.aval) for atom in equation.outvars]
    call = equation.replace(invars=variables, outvars=results)
    alone = like.replace(constvars=[], invars=variables, outvars=results, eqns=[call])
    fixed = equation.params["num_consts"]

    def pull_back(*inputs: jax.Array) -> Any:
        def function(*moving: jax.Array) -> list[jax.Array]:
            outputs = jax.core.eval_jaxpr(alone, (), *inputs[:fixed], *moving)
            return [output for output in outputs if jnp.issubdtype(output.dtype, jnp.inexact)]

        outputs, transposed = jax.vjp(function, *inputs[fixed:])
        return transposed(outputs)

    try:
        traced = jax.make_jaxpr(pull_back)(*(atom.aval for atom in variables))
    except Exception:  # A rule may refuse to differentiate. It will refuse again when it matters.
        return None
    return describe(traced, with_rules=False)
