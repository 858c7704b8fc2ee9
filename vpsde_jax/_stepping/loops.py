"""The loops that step a state: over numbered steps, or over those that a controller chooses.

diffrax's solvers and controllers take the steps. `diffeqsolve` would drive them too, but it reports
errors through calls to Python, which keep a program out of JAX's persistent cache and tie it to the
machine that traced it. Here a failure is a flag.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from .._core.numerics import counts_up_to, in_any_copy
from .._core.workarounds import with_forward_mode
from .._noise.source import BLOCK
from .brownian import draw_block, normal_from_block
from .solvers import Normals, Solver
from .terms import Span

_BRANCHING = 16  # A gradient keeps at most so many states for each level of its nested loops.
_LEAST_STEP = 100  # In roundings, as in diffrax. A shorter last step would interpolate badly.


def run_steps[State](
    step: Callable[[Int[Array, ""], Array, State, Normals], tuple[Array, State]],
    x: Float[Array, "*shape"],
    memory: State,
    saves: Int[Array, " saves"],
    limit: int,
    key_words: UInt32[Any, " words"],  # Not read if there are no streams.
    streams: int,
) -> tuple[Float[Array, "saves *shape"], State]:
    """`x, memory = step(n, x, memory, normals)` for n from 1, saving x after the steps `saves`.

    Step n gets draw n of each stream, and the draws of four steps are made at once. There are at
    most `limit` steps. A vmap may take some after the last save, which must leave x as it is.
    """
    # How many saves come before each step. Repeated saves share the place of the first.
    places = counts_up_to(saves + 1, limit + 2)

    def going(state: Any) -> Bool[Array, ""]:
        return state[0] <= saves[-1]

    def run_block(state: Any) -> Any:
        block = state[0] // BLOCK
        drawn = [draw_block(key_words, x.size, x.dtype, s, block) for s in range(streams)]

        def run_step(state: Any) -> Any:
            n, flat, memory, saved = state
            normals = [normal_from_block(pairs, n, x) for pairs in drawn]
            moved, memory = step(n, flat.reshape(x.shape), memory, normals.__getitem__)
            if len(saves) > 1:
                here, after = places[n], places[n + 1]
                saved = _if_any(after > here, lambda rows: rows.at[here].set(moved.ravel()), saved)
            return n + 1, moved.ravel(), memory, saved

        return _repeat(lambda s: going(s) & (s[0] // BLOCK == block), run_step, state, BLOCK)

    # XLA:CPU is slow on a short trailing axis, so the loop holds a flat state.
    start = (jnp.int32(1), x.ravel(), memory, jnp.tile(x.ravel(), (len(saves), 1)))
    with jax.default_matmul_precision("highest"):
        _, end, memory, saved = _repeat(going, run_block, start, limit // BLOCK + 1)
    saved = saved[places[saves]] if len(saves) > 1 else end
    return saved.reshape(len(saves), *x.shape), memory


class _Progress(NamedTuple):
    """An adaptive run, before it tries the step `span`."""

    span: Span
    y: Any
    solver_state: Any
    controller_state: Any
    jumped: Bool[Any, ""]
    working: Bool[Any, ""]  # Neither the solver nor the controller has given up.
    saved: Any  # How many saves are done, and the states there.


def run_adaptively[State](
    terms: diffrax.AbstractTerm,
    solver: Solver,
    controller: Any,
    y: State,
    span: Span,
    saves: Float[Array, " saves"],
    limit: int,
    first_step: Float[Array, ""] | None = None,
    args: Any = None,
) -> tuple[State, Bool[Array, ""], Any]:
    """The states at `saves`, whether `limit` steps covered `span`, and the controller's state.

    The times must rise. A save inside a step is interpolated by the solver.
    """
    solver, (start, end) = _with_tolerances_of(controller, with_forward_mode(solver)), span
    order, fixed = solver.error_order(terms), lax.stop_gradient(end)
    near_end = fixed - _LEAST_STEP * (fixed - jnp.nextafter(fixed, -jnp.inf))

    def unfinished(run: _Progress) -> Bool[Array, ""]:
        return run.working & (run.span[0] < end)

    def attempt(run: _Progress) -> _Progress:
        moved, error, dense, solver_state, solved = solver.step(
            terms, *run.span, run.y, args, run.solver_state, run.jumped
        )
        error = jax.tree.map(lambda e: jnp.where(jnp.isnan(e), jnp.inf, e), error)
        keep, t0, t1, jumped, controller_state, controlled = controller.adapt_step_size(
            *run.span, run.y, moved, args, error, order, run.controller_state
        )
        t0 = jnp.where(t0 < end, t0, end)
        t1 = jnp.where(t1 > near_end, jnp.where(keep, end, (t0 + end) / 2), t1)
        working = diffrax.is_successful(controlled) & (diffrax.is_successful(solved) | ~keep)
        y, solver_state, jumped = _chosen(
            keep, (moved, solver_state, jumped), (run.y, run.solver_state, run.jumped)
        )
        curve = solver.interpolation_cls(t0=run.span[0], t1=run.span[1], **dense)
        saved = _save(curve, saves, jnp.where(keep, run.span[1], -jnp.inf), run.saved)
        # Under a vmap, a run that has ended waits for the others. It has no saves left to make.
        new = _Progress((t0, t1), y, solver_state, controller_state, jumped, working, None)
        return _chosen(unfinished(run), new, run._replace(saved=None))._replace(saved=saved)

    with jax.default_matmul_precision("highest"):
        t1, control = controller.init(terms, start, end, y, first_step, args, solver.func, order)
        first = (start, jnp.where(t1 < end, t1, end))
        saved = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(saves), *leaf.shape)), y)
        state = solver.init(terms, *first, y, args)
        run = _Progress(first, y, state, control, False, True, (jnp.int32(0), saved))
        run = _repeat(unfinished, attempt, jax.tree.map(jnp.asarray, run), limit)
    return run.saved[1], run.working & (run.span[0] >= end), run.controller_state


def _save(curve: Any, saves: Array, until: Float[Array, ""], saved: tuple[Array, Any]) -> Any:
    """Go on from the saves that are done, to the last that is not after `until`."""

    def due(saved: tuple[Array, Any]) -> Bool[Array, ""]:
        return (saved[0] < len(saves)) & (saves[saved[0]] <= until)

    def save_next(saved: tuple[Array, Any]) -> tuple[Array, Any]:
        done, states = saved
        y = curve.evaluate(jnp.where(due(saved), saves[done], curve.t0))
        y = _chosen(due(saved), y, jax.tree.map(lambda rows: rows[done], states))
        return done + due(saved), jax.tree.map(lambda rows, y: rows.at[done].set(y), states, y)

    return _repeat(due, save_next, saved, len(saves))


def _chosen[State](condition: Bool[Array, ""], new: State, old: State) -> State:
    return jax.tree.map(partial(jnp.where, condition), new, old)


def _with_tolerances_of(controller: Any, solver: Solver) -> Solver:
    """By default, an implicit solver's root finder takes its tolerances from the controller."""
    unset = diffrax.ImplicitEuler().root_finder.rtol

    def filled(path: Any, leaf: Any) -> Any:
        return getattr(controller, path[-1].name) if leaf is unset else leaf

    return jax.tree.map_with_path(filled, solver)


def _repeat[State](
    going: Callable[[State], Array], body: Callable, state: State, limit: int
) -> State:
    """A while loop that reverse mode can transpose. It gives up at `limit` turns, or a few more.

    Under a vmap it runs until every copy is done, so `body` must do no harm to one that is.
    """
    levels = math.ceil(math.log2(limit) / math.log2(_BRANCHING))
    length = round(limit ** (1 / levels)) if levels > 1 else limit
    inner = partial(_repeat, going, body, limit=math.ceil(limit / length)) if levels > 1 else body
    turn = jax.checkpoint(lambda state: _if_any(going(state), inner, state), prevent_cse=False)
    return lax.scan(lambda state, _: (turn(state), None), state, length=length)[0]


def _if_any[State](flag: Bool[Array, ""], change: Callable[[State], State], state: State) -> State:
    return lax.cond(in_any_copy(flag), change, lambda same: same, state)
