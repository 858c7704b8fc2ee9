"""A user's function as it is now: its operations, and the numbers that they read.

`jit` knows a function by its identity. So it misses a global that has changed, and compiles again
for every fresh lambda. A snapshot is traced anew for each call, and is known by its operations.

A jaxpr as a value that is equal for equal programs.

A custom rule is a Python function that JAX calls later, so it is known by what it does when traced.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .compiling import UserCode, is_tracing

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


_OUR_FOLDER, _JAX_FOLDER = str(Path(__file__).parents[1]), str(Path(jax.__file__).parent)
_MOST_BATCHED = 4  # A limit on work: a batching rule is traced for each subset of its arguments.

# Where each rule that is being traced was written, from the outermost.
Rules = tuple[Hashable, ...]

# `jit` and the loops reuse a function's jaxpr, and with it what its rules first did.
_described: weakref.WeakKeyDictionary[core.Jaxpr, dict[Rules, Hashable]]
_described = weakref.WeakKeyDictionary()


def describe(part: Any, within: Rules = ()) -> Hashable:
    """A jaxpr, or any parameter of an operation. What cannot be compared equals nothing."""
    if isinstance(part, core.ClosedJaxpr):
        return _describe_once(part.jaxpr, within), describe(list(part.consts))
    if isinstance(part, core.Jaxpr):
        return _describe_once(part, within)
    if isinstance(part, dict):
        part = list(part.items())
    if isinstance(part, tuple | list):
        return tuple(describe(item, within) for item in part)
    if isinstance(part, jax.core.Tracer):
        return object()
    if isinstance(part, jax.Array) and jnp.issubdtype(part.dtype, jax.dtypes.prng_key):
        part = jax.random.key_data(part)
    if hasattr(part, "__array__") and not isinstance(part, type):
        array = np.asarray(part)
        return array.dtype, array.shape, array.tobytes()
    return part if isinstance(part, Hashable) else object()


def _describe_once(jaxpr: core.Jaxpr, within: Rules) -> Hashable:
    known = _described.setdefault(jaxpr, {})
    if within not in known:
        known[within] = _describe_operations(jaxpr, within)
    return known[within]


def _describe_operations(jaxpr: core.Jaxpr, within: Rules) -> Hashable:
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
        (eqn.primitive, read(eqn.invars), _describe_call(eqn, within), define(eqn.outvars))
        for eqn in jaxpr.eqns
    )
    return inputs, operations, read(jaxpr.outvars)


def _describe_call(equation: Any, within: Rules) -> Hashable:
    name, parameters = equation.primitive.name, equation.params
    if name not in _TRANSFORMATIONS:
        return describe(parameters, within)
    body = next(value for value in parameters.values() if isinstance(value, core.ClosedJaxpr))
    parts = (body.jaxpr, parameters.get("jvp_jaxpr_fun", parameters.get("bwd", body.jaxpr)))
    sources = tuple(part.debug_info.func_src_info for part in parts)
    # Most rules call their own function. Any other that they call shapes a higher derivative.
    if sources in within or (name == "custom_jvp_call" and _is_fixed(body.jaxpr, sources[1])):
        return describe(body, within), sources
    return describe(body, within), _describe_rule(equation, body.jaxpr, (*within, sources))


def _is_fixed(body: core.Jaxpr, rule_source: str) -> bool:
    """Whether the rule is ours or an activation's. Tracing those would slow a network's calls."""
    function_name, _, place = body.debug_info.func_src_info.partition(" at ")
    has_rule = isinstance(getattr(jax.nn, function_name, None), jax.custom_jvp)
    # If a user gives `relu` another rule, the body is a call with its first.
    wrapped = any(eqn.primitive.name in _TRANSFORMATIONS for eqn in body.eqns)
    return _OUR_FOLDER in rule_source or (has_rule and _JAX_FOLDER in place and not wrapped)


def _describe_rule(equation: Any, like: core.Jaxpr, within: Rules) -> Hashable:
    """What the operation's rule does now."""
    name, parameters = equation.primitive.name, equation.params
    variables = [core.Var(atom.aval) for atom in equation.invars]
    results = [core.Var(atom.aval) for atom in equation.outvars]
    call = equation.replace(invars=variables, outvars=results)
    alone = like.replace(constvars=[], invars=variables, outvars=results, eqns=[call])

    def traced(moving: tuple[int, ...]) -> Hashable:
        def transformed(*inputs: Any) -> Any:
            def function(*moved: Any) -> Any:
                arguments = dict(enumerate(inputs)) | dict(zip(moving, moved, strict=True))
                return jax.core.eval_jaxpr(alone, (), *arguments.values())

            return _TRANSFORMATIONS[name](function, tuple(inputs[i] for i in moving))

        try:
            jaxpr = jax.make_jaxpr(transformed)(*(atom.aval for atom in variables))
        except Exception:  # A rule may refuse. It will refuse again when it matters.
            return None
        return describe(jaxpr, within)

    if "vmap" not in name:
        free = range(parameters["num_consts"], len(variables))
        return traced(tuple(i for i in free if _is_inexact(variables[i].aval)))
    free = range(parameters["in_tree"].children()[0].num_leaves, len(variables))
    if len(free) > _MOST_BATCHED:
        return object()
    subsets = (itertools.combinations(free, size + 1) for size in range(len(free)))
    return tuple(map(traced, itertools.chain(*subsets)))


def _push_forward(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    return jax.jvp(function, inputs, inputs)


def _pull_back(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    outputs, transposed = jax.vjp(lambda *x: list(filter(_is_inexact, function(*x))), *inputs)
    return outputs, transposed(outputs)


def _batch(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    return jax.vmap(function)(*(jax.lax.broadcast(x, (2,)) for x in inputs))


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


_TRANSFORMATIONS = {
    "custom_jvp_call": _push_forward,
    "custom_vjp_call": _pull_back,
    "custom_vmap_call": _batch,
}
