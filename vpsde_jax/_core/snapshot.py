"""A user's function as it is now: its operations, and the numbers that they read.

`jit` knows a function by its identity. So it misses a global that has changed, and compiles again
for every fresh lambda. A snapshot is traced anew for each call. Its numbers become arguments, and
its operations are compared with those of earlier snapshots, by `_describe`.

What cannot be compared equals nothing, so it is compiled again and is never out of date. That holds
for a user's own derivative or batching rule, which is Python code that JAX runs only later.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .compiling import UserCode

_KEPT = 64  # How many programs are remembered. No function keeps as many compilations of them.
_OUR_FOLDER, _JAX_FOLDER = str(Path(__file__).parents[1]), str(Path(jax.__file__).parent)
_CALLS_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")

# A function under `jit` gives the same jaxpr each time, and JAX takes its rules to be unchanged.
# So a jaxpr is described once, and equals itself whatever rules it holds.
_described: weakref.WeakKeyDictionary[core.Jaxpr, Hashable] = weakref.WeakKeyDictionary()


class Snapshot(UserCode):
    """Callable on arrays like those it was traced with. New numbers do not make a new pytree."""

    jaxpr: Any = eqx.field(static=True)  # The same object for equal programs.
    constants: list[Any]

    @classmethod
    def of(cls, function: Callable[..., jax.Array], *examples: Any) -> "Snapshot":
        """Trace `function`, which returns one array, on arguments like `examples`."""
        traced = _trace(function, examples)
        jaxpr = traced.jaxpr
        variables, constants = list(jaxpr.constvars), list(map(_own_copy, traced.consts))

        def as_variable(atom: Any) -> Any:
            """A float that is written in the program becomes one of its constants."""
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
    return _describe(_trace(function, examples))


def _shared(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Any earlier jaxpr with the same operations, so that its compilations serve."""
    slot = _slot_for(_describe(jaxpr))
    if not slot:
        slot.append(jaxpr)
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


def _describe(part: Any) -> Hashable:
    """A jaxpr, or any parameter of an operation, as a value that is equal for equal programs."""
    if isinstance(part, core.ClosedJaxpr | core.Jaxpr):
        # Newer versions of JAX have one class for both.
        jaxpr: Any = getattr(part, "jaxpr", part)
        if jaxpr not in _described:
            _described[jaxpr] = _describe_operations(jaxpr)
        return _described[jaxpr], _describe(list(getattr(part, "consts", ())))
    if isinstance(part, dict):
        part = list(part.items())
    if isinstance(part, tuple | list):
        return tuple(map(_describe, part))
    if isinstance(part, jax.core.Tracer):
        return object()
    if isinstance(part, jax.Array) and jnp.issubdtype(part.dtype, jax.dtypes.prng_key):
        part = jax.random.key_data(part)
    if hasattr(part, "__array__") and not isinstance(part, type):
        array = np.asarray(part)
        return array.dtype, array.shape, array.tobytes()
    return part if isinstance(part, Hashable) else object()


def _describe_operations(jaxpr: core.Jaxpr) -> Hashable:
    """Variables are numbered in the order in which they are defined, since their names differ."""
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
    if equation.primitive.name not in _CALLS_WITH_RULES:
        return _describe(equation.params)
    if equation.primitive.name == "custom_jvp_call":
        body, rule = equation.params["call_jaxpr"], equation.params["jvp_jaxpr_fun"]
        sources = (body.jaxpr.debug_info.func_src_info, rule.debug_info.func_src_info)
        if _is_fixed(body.jaxpr, *sources):
            return _describe(body), sources
    return object()


def _is_fixed(body: core.Jaxpr, function_source: str, rule_source: str) -> bool:
    """Whether a derivative rule is ours or JAX's. A source is "NAME at FILE:LINE"."""
    name, _, place = function_source.lstrip("_").partition(" at ")
    if _OUR_FOLDER in rule_source or rule_source.startswith(f"_{name}_jvp at {_JAX_FOLDER}"):
        return True
    # JAX gives `relu` and `logit` their rules by `defjvps`, which hides where a rule was written.
    # If a user gives one of them another rule, the body is a call that has the first.
    if _JAX_FOLDER not in place or any(e.primitive.name in _CALLS_WITH_RULES for e in body.eqns):
        return False
    function = getattr(jax.nn, name, None) or getattr(jax.scipy.special, name, None)
    return isinstance(function, jax.custom_jvp)
