"""Limited-memory BFGS."""

from dataclasses import KW_ONLY
from typing import NamedTuple, Self, TypedDict

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

from .._base import Context, Leaf, option
from .._math import Count, Named, Scalar, Tensor, divide, dot, global_norm, times
from .._math.bounds import where_free
from .searches import line
from .wolfe_solver import AbstractWolfeSolver, LineStep


class LBFGSState(TypedDict):
    grad: Tensor
    diff_params_memory: Inexact[Array, "memory *shape"]
    diff_updates_memory: Inexact[Array, "memory *shape"]


class LBFGS(AbstractWolfeSolver[LBFGSState]):
    r"""Limited-memory BFGS with a strong-Wolfe line search, for smooth, full-batch losses.

    It keeps the last few pairs of a change $s$ of the parameters and the change $y$ of the
    gradient. Its estimate $H$ of the inverse Hessian starts as $\frac{s^\top y}{y^\top y} I$ for
    the newest pair, and is updated by each pair in turn:

    $$H \leftarrow (I - \rho s y^\top) H (I - \rho y s^\top) + \rho s s^\top,
    \qquad \rho = 1 / s^\top y$$

    It then searches along $d = -\eta H g$, starting at $\alpha = 1$, for a step with

    $$f(\theta + \alpha d) \le f(\theta) + c_1 \alpha g^\top d, \qquad
    |\nabla f(\theta + \alpha d)^\top d| \le c_2 |g^\top d|$$

    It needs no tuning. Use `descend` in place of `step`. Both gradients of a pair are
    computed within one call, so the data may change between steps.

    Near a minimum, where rounding hides the changes of the loss, a limited number of steps are
    accepted on the slope alone, and the loss may rise in its last few bits. A search that finds no
    lower loss leaves the parameters exactly unchanged and clears the history. So if
    `metrics()["step_size"]` ($\alpha$) is 0 twice in a row, no more progress can be made.
    `metrics()` also has the last step's `search_failed` and `search_trials`. Derivatives through a
    step take $\alpha$ as a constant; for those of the minimum, use `minimize`. Within `Projected`,
    it takes a `Box` or `NonNegative` as bounds.

    Liu and Nocedal, [On the limited memory BFGS method for large scale
    optimization](https://doi.org/10.1007/BF01589116), 1989.

    Attributes:
        learning_rate: $\eta$, which only sets the first trial of each search.
        memory_size: The number of pairs. Each takes two copies of the parameters.
        max_steps: The maximum number of trials in one search. After that, the trial with the lowest
            loss is taken.
        slope_rtol: $c_1$.
        curv_rtol: $c_2$. A smaller one makes the search more exact.

    Example:
        ```python
        opt = eqopt.LBFGS().init(model)
        model, opt, loss = opt.descend(loss_fn, model, batch)
        ```
    """

    _: KW_ONLY
    memory_size: int = option(10, at_least=1)

    exact_slots = ("grad", "diff_params_memory", "diff_updates_memory")

    def init_leaf(self, param: Tensor, leaf: Leaf) -> LBFGSState:
        rows = jnp.zeros((self.memory_size, *param.shape), param.dtype)
        return {"grad": rows[0], "diff_params_memory": rows, "diff_updates_memory": rows}

    def slot_axes(self, slot: str, leaf: Leaf) -> tuple[int | None, ...] | None:
        return None if slot == "grad" else (None, *range(len(leaf.axes.shape)))

    def direction(self, grads: Named, params: Named, ctx: Context) -> Named:
        memory = self._memory(ctx)
        if ctx.bounds:  # the entries that a bound holds drop out of every pair
            _, full_grads = ctx.value_and_grad()
            downhill = {name: -x for name, x in full_grads.items()}
            memory = _Memory(*(where_free(rows, downhill, params, ctx.bounds) for rows in memory))
        return _direction(memory, self.history_length, grads, ctx.units)

    def learn(self, step: LineStep, ctx: Context) -> Self:
        oldest = self.history_length % self.memory_size
        s, y = _with_pair(self._memory(ctx), oldest, _Memory(step.s, step.y), step.has_curvature)
        return ctx.with_slots(self, diff_params_memory=s, diff_updates_memory=y)

    def _memory(self, ctx: Context) -> "_Memory":
        return _Memory(ctx.slot(self, "diff_params_memory"), ctx.slot(self, "diff_updates_memory"))


class _Memory(NamedTuple):
    """The pairs, stacked along a first axis. Pair number `i` is in row `i % memory_size`."""

    s: Named
    y: Named


@jax.jit
def _direction(memory: _Memory, history_length: Count, grads: Named, units: Named) -> Named:
    """`-H @ grads`, by the two-loop recursion. `H` starts as a multiple of `units` squared."""
    if not grads:
        return {}

    def in_units(arrays: Named) -> Named:
        return {name: units[name] * x for name, x in arrays.items()} if units else arrays

    size = len(jax.tree.leaves(memory)[0])
    oldest = history_length % size
    rows = (oldest + jnp.arange(size, dtype=oldest.dtype)) % size

    def pair(row: Count) -> _Memory:
        return jax.tree.map(lambda x: x[row], memory)

    def first_loop(q: Named, row: Count) -> tuple[Named, tuple[Scalar, Scalar]]:
        s, y = pair(row)
        # This is recomputed and not stored, because `carry` may have dropped some parameters.
        curvature = dot(s, y)
        is_usable = (row < history_length) & (curvature > 0) & (curvature < jnp.inf)
        curvature = jnp.where(is_usable, curvature, 0)
        weight = divide(dot(s, q), curvature)
        return line.along(q, -weight, y), (weight, curvature)

    def second_loop(r: Named, entry: tuple) -> tuple[Named, None]:
        row, weight, curvature = entry
        s, y = pair(row)
        return line.along(r, weight - divide(dot(y, r), curvature), s), None

    q, (weights, curvatures) = lax.scan(first_loop, grads, rows, reverse=True)
    # The newest usable pair sets the scale. Without one, the step has a length of at most 1.
    newest = size - 1 - jnp.argmax(curvatures[::-1] > 0)
    y_norm = global_norm(in_units(pair(rows[newest]).y).values())
    scale = jnp.where(
        curvatures[newest] > 0,
        divide(divide(curvatures[newest], y_norm), y_norm),
        1 / jnp.maximum(global_norm(in_units(grads).values()), 1),
    )
    r = in_units({name: times(scale, x) for name, x in in_units(q).items()})
    r, _ = lax.scan(second_loop, r, (rows, weights, curvatures))
    return {name: -x for name, x in r.items()}


@jax.jit
def _with_pair(memory: _Memory, row: Count, pair: _Memory, is_usable: Array) -> _Memory:
    def remember(rows: Array, new: Array) -> Array:
        return rows.at[row].set(jnp.where(is_usable, new, rows[row]))

    return jax.tree.map(remember, memory, pair)
