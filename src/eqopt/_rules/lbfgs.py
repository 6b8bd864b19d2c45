"""Limited-memory BFGS."""

from dataclasses import KW_ONLY
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core.annotations import Count, Flag, Named, Scalar, Slots
from .._core.control import select
from .._core.hyper import Hyper, hyper, size_option
from .._core.leaf import Leaf
from .._core.numerics import all_finite, divide, dot, global_norm, increment, times
from .._core.objective import Context
from .._core.part import tracked
from .._core.rule import AbstractTreeRule
from .._search import line
from .._search.base import AbstractSearch
from .._search.wolfe import Conditions, wolfe_search

_ROUNDING = {32: 1e-6, 64: 1e-10}  # the relative error assumed of a loss, by its bits
_PATIENCE = 100  # how many steps may go by the slope alone between two falls beyond that


class LBFGS(AbstractSearch, AbstractTreeRule):
    r"""Limited-memory BFGS with a strong-Wolfe line search, for smooth, full-batch losses.

    It keeps the last few changes $s$ of the parameters and $y$ of the gradient. They
    define an estimate $H$ of the inverse Hessian, by applying

    $$H \leftarrow (I - \rho s y^\top) H (I - \rho y s^\top) + \rho s s^\top,
    \qquad \rho = 1 / s^\top y$$

    for each pair in turn to $\frac{s^\top y}{y^\top y} I$ of the newest. Along
    $d = -\eta H g$ it then searches, from $\alpha = 1$, for a step with

    $$f(\theta + \alpha d) \le f(\theta) + c_1 \alpha g^\top d, \qquad
    |\nabla f(\theta + \alpha d)^\top d| \le c_2 |g^\top d|$$

    It needs no tuning, and steps through `descend` only. Both ends of a pair come from
    one call's loss, so the data may change between steps.

    Near a minimum, where rounding hides the changes of the loss, a limited number of
    steps go by the slope alone, and the loss may rise in its last few bits. A search that
    finds nothing leaves the parameters bit for bit and empties the memory. So
    `metrics()["step_size"]` ($\alpha$) being 0 twice in a row means that no more progress can
    be made. `metrics()` also has the last step's `search_failed` and `search_trials`.
    Derivatives through a step take $\alpha$ as a constant.

    Liu and Nocedal, [On the limited memory BFGS method for large scale
    optimization](https://doi.org/10.1007/BF01589116), 1989.

    Attributes:
        learning_rate: $\eta$, which only sets the first trial of each search.
        memory_size: The number of pairs. Each takes two copies of the parameters.
        max_steps: The most trials in one search, after which it takes the lowest.
        slope_rtol: $c_1$.
        curv_rtol: $c_2$. A smaller one makes the search more exact.

    Example:
        ```python
        opt = eqopt.LBFGS().init(model)
        model, opt, loss = opt.descend(loss_fn, model, batch)
        ```
    """

    learning_rate: Hyper = hyper(1.0, at_least=0)
    _: KW_ONLY
    memory_size: int = size_option(10, at_least=1)
    max_steps: Hyper = hyper(30, at_least=1, integer=True)
    slope_rtol: Hyper = hyper(1e-4, at_least=0, below=0.5)
    curv_rtol: Hyper = hyper(0.9, above=0, below=1)

    _pairs: Count = tracked(0)  # since the memory was last emptied; pair i is in row i % size
    _idle_steps: Count = tracked(0)

    def _init_leaf(self, param: Array, leaf: Leaf) -> Slots:
        rows = jnp.zeros((self.memory_size, *param.shape), param.dtype)
        return super()._init_leaf(param, leaf) | dict.fromkeys(_Memory._fields, rows)

    def _slot_axes(self, slot: str, name: str) -> tuple[int | None, ...] | None:
        axes = range(len(self._layout.trainable[name].shape))
        return (None, *axes) if slot in _Memory._fields else None

    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        assert context.start is not None
        now = self._now(context)
        direction = _direction(self._memory(), self._pairs, grads, now.learning_rate)
        start = line.traced_once(context.start, params, direction)

        slack, must_fall = _rounding_error(start.value), self._idle_steps >= _PATIENCE
        conditions = Conditions(now.slope_rtol, now.curv_rtol, slack, must_fall, now.max_steps)
        outcome = wolfe_search(start, params, direction, conditions)

        moved = line.kept(self._layout, line.along(params, outcome.step, direction))
        moved = select(outcome.found, moved, params)
        outcome = line.differentiable(outcome, start.objective, moved)
        before = _Position(params, start.value, start.grads)
        rule = _updated(self, before, moved, direction, outcome)
        return moved, rule, ~rule._search_failed

    def _memory(self) -> "_Memory":
        return _Memory(*map(self._slot, _Memory._fields))


class _Position(NamedTuple):
    params: Named
    value: Scalar
    grads: Named


class _Memory(NamedTuple):
    """The pairs, stacked along a first axis."""

    diff_params_memory: Named
    diff_updates_memory: Named


@jax.jit
def _direction(memory: _Memory, pairs: Count, grads: Named, rate: Scalar) -> Named:
    """`-rate * H @ grads`, by the two-loop recursion."""
    if not grads:
        return {}
    size = len(jax.tree.leaves(memory)[0])
    rows = (pairs % size + jnp.arange(size, dtype=pairs.dtype)) % size  # oldest first

    def pair(row: Count) -> _Memory:
        return jax.tree.map(lambda x: x[row], memory)

    def peel(q: Named, row: Count) -> tuple[Named, tuple[Scalar, Scalar]]:
        s, y = pair(row)
        # Taken from the rows themselves, since `carry` may have dropped some parameters.
        curvature = dot(s, y)
        is_usable = (row < pairs) & (curvature > 0) & (curvature < jnp.inf)
        curvature = jnp.where(is_usable, curvature, 0)
        weight = divide(dot(s, q), curvature)
        return line.along(q, -weight, y), (weight, curvature)

    def restore(r: Named, entry: tuple) -> tuple[Named, None]:
        row, weight, curvature = entry
        s, y = pair(row)
        return line.along(r, weight - divide(dot(y, r), curvature), s), None

    q, (weights, curvatures) = lax.scan(peel, grads, rows, reverse=True)
    newest = size - 1 - jnp.argmax(curvatures[::-1] > 0)
    y_norm = global_norm(pair(rows[newest])[1].values())
    scale = jnp.where(
        curvatures[newest] > 0,
        divide(divide(curvatures[newest], y_norm), y_norm),
        1 / jnp.maximum(global_norm(grads.values()), 1),
    )
    r = {name: times(scale, x) for name, x in q.items()}
    r, _ = lax.scan(restore, r, (rows, weights, curvatures))
    return {name: times(-rate, x) for name, x in r.items()}


@jax.jit
def _updated(
    rule: LBFGS, start: _Position, moved: Named, direction: Named, outcome: line.Outcome
) -> LBFGS:
    """The state after a search."""
    is_sound = all_finite([start.value, *start.grads.values()])
    has_moved = line.differ(moved, start.params)
    failed = ~is_sound | (line.any_nonzero(direction) & ~has_moved)

    s = line.difference(*(line.visible(rule._layout, x) for x in (moved, start.params)))
    y = line.difference(outcome.grads, start.grads)
    curvature = dot(s, y)
    learns = (curvature > 0) & (curvature < jnp.inf)
    pairs = jnp.where(learns, increment(rule._pairs), rule._pairs)
    row = rule._pairs % rule.memory_size

    def remember(rows: Array, new: Array) -> Array:
        return rows.at[row].set(jnp.where(learns, new, rows[row]))

    idle_steps = _idle_steps(rule._idle_steps, start, s, outcome.value)
    return (
        rule._with(
            _count=jnp.where(is_sound, increment(rule.count), rule.count),
            _pairs=jnp.where(is_sound & failed, 0, pairs),
            _idle_steps=jnp.where(is_sound, idle_steps, rule._idle_steps),
        )
        ._with_slots(**jax.tree.map(remember, rule._memory(), _Memory(s, y))._asdict())
        ._after(outcome._replace(found=~failed), start.value.dtype)
    )


def _idle_steps(so_far: Count, start: _Position, move: Named, value: Scalar) -> Count:
    """Count the steps that the value did not vouch for, so that they come to an end."""
    fall = start.value - value.astype(start.value.dtype)
    # A move within the last bits of the parameters shows that the slope is mere noise too.
    last_bits = (16 * jnp.finfo(x.dtype).eps * x for x in start.params.values())
    is_noise = global_norm(move.values()) <= global_norm(last_bits)
    idle_steps = jnp.where(fall > 0, so_far, so_far + jnp.where(is_noise, _PATIENCE // 5, 1))
    return jnp.where(fall > _rounding_error(start.value), 0, jnp.minimum(idle_steps, _PATIENCE))


def _rounding_error(value: Scalar) -> Scalar:
    return _ROUNDING[jnp.finfo(value.dtype).bits] * abs(value)
