"""Accelerated proximal gradient descent."""

from collections.abc import Iterable
from dataclasses import KW_ONLY
from typing import Any, NamedTuple, Self, TypedDict

import jax.numpy as jnp
from jax import lax

from .._base import AbstractTreeRule, Context, Hyper, Leaf, Selector, hyper, selector, tracked
from .._math import (
    Count,
    Flag,
    Named,
    Scalar,
    Tensor,
    differ,
    difference,
    divide,
    dot,
    global_norm,
    increment,
    select,
    times,
    while_loop,
)
from .._math.bounds import clipped
from ..projections import L1, AbstractProjection, Box, NonNegative
from .point import Point
from .searches import line
from .solver import AbstractLineSearch


class ProximalGradientState(TypedDict):
    grad: Tensor
    velocity: Tensor  # the last step


class _Search(NamedTuple):
    end: Point
    step: Scalar  # the step size that led to `end`
    longest: Scalar  # the largest step size that the curvature on the way to `end` allows
    trials: Count
    found: Flag


class ProximalGradient(AbstractLineSearch, AbstractTreeRule[ProximalGradientState]):
    r"""Minimise a smooth loss plus an L1 penalty, or within a set. This is FISTA with restarts.

    $$y = \theta + \frac{k}{k + 3} (\theta - \theta_\text{last}), \qquad
    \theta \leftarrow \operatorname{prox}_t(y - t \nabla f(y))$$

    For `L1`, the proximal map shrinks each entry towards 0, which gives exact zeros. For a set, it
    is the projection onto that set. A search shortens $t$ until it suits the curvature of the loss,
    so there is nothing to tune. The count $k$ returns to 0 whenever the momentum points uphill.

    Use `descend` in place of `step`. The loss that it reports leaves out the penalty.
    `metrics()` adds `step_size` ($t$), `search_trials` and `search_failed`.

    Beck and Teboulle, [A fast iterative shrinkage-thresholding
    algorithm](https://doi.org/10.1137/080716542), 2009. O'Donoghue and Candès, [Adaptive restart
    for accelerated gradient schemes](https://arxiv.org/abs/1204.3982), 2012.

    Attributes:
        penalty: `eqopt.projections.L1(strength)`, or any set of `eqopt.projections`.
        on: A selector for the parameters that it applies to; all trainable ones by default.
        max_steps: The maximum number of trials in one search.

    Example:
        ```python
        lasso = eqopt.ProximalGradient(eqopt.projections.L1(0.01), on=eqopt.Role.MATRIX)
        model, opt, loss = lasso.init(model).descend(loss_fn, model, batch)
        ```
    """

    penalty: L1 | AbstractProjection
    on: Selector = selector()
    _: KW_ONLY
    max_steps: Hyper = hyper(60, at_least=1, integer=True)

    _next_step: Scalar = tracked(None)  # 0 means that the next step chooses its own
    _momentum_count: Count = tracked(0, key="streak")  # k in the formula

    traits = ("takes_bounds",)
    exact_slots = ("grad", "velocity")

    def init_leaf(self, param: Tensor, leaf: Leaf) -> ProximalGradientState:
        return {"grad": jnp.zeros_like(param), "velocity": jnp.zeros_like(param)}

    def start(self, params: Named, ctx: Context) -> Self:
        selected = self._names(ctx.parameters)
        selects_trainable = any(not ctx.parameters[name].frozen for name in selected)
        selects_only_other_groups = selects_trainable and not self._names(params)
        on: Any = self.on
        must_select = on is not None and not on.may_be_empty
        if must_select and (not on or selects_only_other_groups):
            raise ValueError(
                "ProximalGradient's on= matches no parameter that it trains. Check the selector, "
                "and within Groups, which group the parameters belong to."
            )
        solver = super().start(params, ctx)
        return solver.evolve(_next_step=solver.step_size)

    def restarted(self) -> Self:
        return self.evolve(
            _next_step=jnp.zeros_like(self._next_step),
            _momentum_count=jnp.zeros_like(self._momentum_count),
        )

    def penalty_value(self, params: Named) -> Scalar | None:
        if not isinstance(self.penalty, L1):
            return None
        return self.penalty.value(self._picked(params))

    def proximal(self, params: Named, steps: Named) -> Named:
        if not isinstance(self.penalty, L1):
            return params
        return params | self.penalty.proximal(self._picked(params), steps)

    def constrain(self, params: Named, ctx: Context) -> Named:
        picked = self._picked(params)
        if isinstance(self.penalty, L1) or not picked:
            return params
        dtypes = {name: ctx.parameters[name].dtype for name in picked}
        return params | self.penalty.project(picked, dtypes)

    def constrains_to_box(self) -> bool:
        return isinstance(self.penalty, L1 | Box | NonNegative)

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        if ctx.bounds and not self.constrains_to_box():
            raise TypeError(
                f"ProximalGradient cannot enforce both bounds and {type(self.penalty).__name__}. "
                "Give the set to Constrained as a constraint instead."
            )
        here = Point(params, *ctx.value_and_grad())
        velocity = ctx.slot(self, "velocity")
        count = self._momentum_count.astype(self._next_step.dtype)
        extrapolated = line.along(params, count / (count + 3), velocity)
        ahead = Point(extrapolated, *ctx.value_and_grad(extrapolated))
        ahead = select(ahead.is_finite(), ahead, here)  # momentum may leave the loss's domain

        first_step = self._first_step(ahead, ctx)
        search = self._search(ahead, first_step, ctx)
        found = jnp.logical_and(search.found, here.is_finite())
        moved = select(found, self._proximal_step(ahead, search.step, ctx), params)

        move = difference(moved, params)
        is_uphill = dot(self._as_gradient(difference(ahead.params, moved), ctx), move) > 0
        # Grow the step size slowly, unless the curvature shows that it is far too small.
        growth = jnp.where(search.longest > 100 * search.step, 4, 1.1)
        # A step too short to move anything says nothing about the curvature.
        is_informative = found & differ(moved, ahead.params)
        solver = self.evolve(
            _next_step=jnp.where(is_informative, growth * search.step, self._next_step),
            _momentum_count=jnp.where(found & ~is_uphill, increment(self._momentum_count), 0),
        )
        solver = ctx.with_slots(solver, velocity=move)

        end = select(found, search.end, lax.stop_gradient(here))
        step = jnp.where(found, search.step, 0)
        outcome = line.Outcome(found, search.trials, step, end.value, end.grads)
        return moved, solver._with_outcome(line.differentiable(outcome, moved, ctx), ctx), found

    def _first_step(self, start: Point, ctx: Context) -> Scalar:
        dtype = self._next_step.dtype
        size = jnp.maximum(global_norm(start.params.values()), 1)
        initial = divide(size, global_norm(start.grads.values()), otherwise=1)
        if self._units(ctx):
            initial = jnp.maximum(initial, 1)  # in these units, the curvature is about 1
        return jnp.where(self._next_step > 0, self._next_step, initial.astype(dtype))

    def _search(self, start: Point, first_step: Scalar, ctx: Context) -> _Search:
        solver, start, first_step = lax.stop_gradient((self, start, first_step))
        eps = jnp.finfo(start.value.dtype).eps

        def keep_going(search: _Search) -> Flag:
            return ~search.found & (search.trials < solver.max_steps) & start.is_finite()

        def try_step(last: _Search) -> _Search:
            shorter = jnp.clip(last.longest, last.step / 1000, last.step / 2)
            step = jnp.where(last.trials == 0, last.step, shorter)
            params = ctx.rounded(solver._proximal_step(start, step, ctx))
            end = Point(params, *ctx.value_and_grad(params))

            move = difference(params, start.params)
            squared_length = dot(solver._as_gradient(move, ctx), move)
            curvature = dot(difference(end.grads, start.grads), move)
            longest = jnp.where(curvature > 0, squared_length / curvature, jnp.inf).astype(
                step.dtype
            )
            longest = jnp.where(end.is_finite(), longest, 0)
            # Rounding hides small changes of the loss, so the gradients decide. The test on the
            # value only rejects a step that is clearly too long.
            excess = end.value - start.value - dot(start.grads, move)
            is_plausible = excess <= squared_length / (2 * step) + eps**0.5 * abs(start.value)
            found = (step <= longest) & is_plausible
            return lax.stop_gradient(_Search(end, step, longest, last.trials + 1, found))

        first = _Search(start, first_step, first_step, jnp.int32(0), jnp.array(False))
        return while_loop(keep_going, try_step, first)

    def _proximal_step(self, start: Point, step: Scalar, ctx: Context) -> Named:
        units = self._units(ctx)
        steps, params = {}, {}
        for name, x in start.params.items():
            steps[name] = times(step, units[name] ** 2 if units else jnp.ones_like(x.real))
            params[name] = x - steps[name] * start.grads[name]
        return clipped(self.constrain(self.proximal(params, steps), ctx), ctx.bounds)

    def _units(self, ctx: Context) -> Named:
        """The units to precondition with. They would distort a ball or a simplex."""
        return ctx.units if self.constrains_to_box() else {}

    def _as_gradient(self, move: Named, ctx: Context) -> Named:
        """The gradient that would cause this move with a step size of 1."""
        units = self._units(ctx)
        if not units:
            return move
        return {name: x / units[name] / units[name] for name, x in move.items()}

    def _picked(self, params: Named) -> Named:
        return {name: params[name] for name in self._names(params)}

    def _names(self, among: Iterable[str]) -> list[str]:
        on: Any = self.on
        return [name for name in among if on is None or name in on]
