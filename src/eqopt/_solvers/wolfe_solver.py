"""The base class of solvers that choose a direction, and leave the rest to a Wolfe search."""

import abc
from dataclasses import KW_ONLY
from typing import Any, Generic, NamedTuple, Self

import jax
import jax.numpy as jnp
from typing_extensions import TypeVar

from .._base import AbstractTreeRule, Context, Hyper, Leaf, hyper, tracked
from .._math import (
    Count,
    Flag,
    Named,
    Scalar,
    Slots,
    Tensor,
    all_finite,
    any_nonzero,
    differ,
    difference,
    dot,
    global_norm,
    increment,
    select,
    times,
)
from .._math.bounds import clipped, free_gradient, where_free
from .point import Point
from .searches import line
from .searches.wolfe import Conditions, wolfe_search
from .solver import AbstractLineSearch

State = TypeVar("State", default=Slots)

_RELATIVE_ERROR = {32: 1e-6, 64: 1e-10}  # that a loss is assumed to have, by its width in bits
# Near a minimum, rounding hides the changes of the loss, and steps are accepted by their slope
# alone. After this many such steps that do not lower the loss, each step must lower it.
_MAX_IDLE_STEPS = 100


class LineStep(NamedTuple):
    """One step of an `AbstractWolfeSolver`, as passed to `learn`. Dicts are keyed by name.

    Attributes:
        params: Where the step began.
        grads: The gradient there, as it was passed to `direction`.
        direction: What `direction` returned.
        length: The multiple of `direction` that the search took.
        s: The change of the parameters.
        y: The change of the gradient.
        has_curvature: Whether `s . y` is positive and finite, as a quasi-Newton update needs.
    """

    params: Named
    grads: Named
    direction: Named
    length: Scalar
    s: Named
    y: Named
    has_curvature: Flag


class AbstractWolfeSolver(AbstractLineSearch, AbstractTreeRule[State], Generic[State]):
    r"""A solver that searches along a direction of your choice, as `LBFGS` and `BFGS` do.

    Implement `direction`, and also `learn` if the method has a memory. Starting at $\alpha = 1$,
    the search looks along $d = \eta \cdot$ `direction` for a step that meets the strong Wolfe
    conditions:

    $$f(\theta + \alpha d) \le f(\theta) + c_1 \alpha g^\top d, \qquad
    |\nabla f(\theta + \alpha d)^\top d| \le c_2 |g^\top d|$$

    It respects the bounds of `Projected` and works in `minimize`. It stores the last gradient in
    the slot `grad`, so if you override `init_leaf`, keep the slots of `super().init_leaf`.
    `metrics()` adds the last step's `step_size` ($\alpha$), `search_trials` and `search_failed`.

    Attributes:
        learning_rate: $\eta$, which only sets the first trial of each search.
        max_steps: The maximum number of trials in one search. After that, the trial with the lowest
            loss is taken.
        slope_rtol: $c_1$.
        curv_rtol: $c_2$. A smaller one makes the search more exact.

    Example:
        ```python
        class SteepestDescent(eqopt.AbstractWolfeSolver):
            def direction(self, grads, params, ctx):
                return {name: -grad for name, grad in grads.items()}


        model, opt, loss = SteepestDescent().init(model).descend(loss_fn, model, batch)
        ```
    """

    learning_rate: Hyper = hyper(1.0, at_least=0)
    _: KW_ONLY
    max_steps: Hyper = hyper(30, at_least=1, integer=True)
    slope_rtol: Hyper = hyper(1e-4, at_least=0, below=0.5)
    curv_rtol: Hyper = hyper(0.9, above=0, below=1)

    _history_length: Count = tracked(0, key="pairs")
    _idle_steps: Count = tracked(0)  # since the loss last fell by more than its rounding error

    traits = ("takes_bounds",)
    exact_slots = ("grad",)

    @property
    def history_length(self) -> Count:
        """The number of steps with `has_curvature` since the start, or since a search failed.

        At 0, `direction` should forget what it has learnt, and point straight downhill.
        """
        return self._history_length

    @abc.abstractmethod
    def direction(self, grads: Named, params: Named, ctx: Context) -> Named:
        """A direction in which the loss falls. `grads` is zero for entries held at a bound."""

    def learn(self, step: LineStep, ctx: Context) -> Self:
        """A copy updated from one step. `history_length` does not yet count that step."""
        return self

    def restarted(self) -> Self:
        """A copy whose `history_length` is 0."""
        return self.evolve(_history_length=jnp.zeros_like(self._history_length))

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Any:
        return {"grad": jnp.zeros_like(param)}

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        free_grads = free_gradient(grads, params, ctx.bounds)
        direction = self.direction(free_grads, params, ctx)
        line_step = {name: times(self.learning_rate, x) for name, x in direction.items()}
        line_step = where_free(line_step, line_step, params, ctx.bounds)

        must_decrease = self._idle_steps >= _MAX_IDLE_STEPS
        slack = _rounding_error(ctx.value)
        conditions = Conditions(
            self.slope_rtol, self.curv_rtol, slack, must_decrease, self.max_steps
        )
        outcome = wolfe_search(ctx, params, line_step, conditions)

        moved = clipped(line.along(params, outcome.step, line_step), ctx.bounds)
        moved = select(outcome.found, ctx.rounded(moved, "kept"), params)
        outcome = line.differentiable(outcome, moved, ctx)
        s = difference(ctx.rounded(moved), ctx.rounded(params))
        start = Point(params, *ctx.value_and_grad())
        assessment = _assess(
            self._history_length, self._idle_steps, start, moved, s, line_step, outcome
        )

        length = times(self.learning_rate, outcome.step)
        step = LineStep(
            params, free_grads, direction, length, s, assessment.y, assessment.has_curvature
        )
        solver = self.learn(step, ctx).evolve(
            _history_length=assessment.history_length, _idle_steps=assessment.idle_steps
        )
        outcome = outcome._replace(found=assessment.found)
        return moved, solver._with_outcome(outcome, ctx), outcome.found


class _Assessment(NamedTuple):
    found: Flag
    y: Named
    has_curvature: Flag
    history_length: Count
    idle_steps: Count


@jax.jit
def _assess(
    history_length: Count,
    idle_steps: Count,
    start: Point,
    moved: Named,
    s: Named,
    direction: Named,
    outcome: line.Outcome,
) -> _Assessment:
    """Whether a search succeeded, and the new values of the solver's two counters."""
    is_finite = all_finite([start.value, *start.grads.values()])
    is_stuck = any_nonzero(direction) & ~differ(moved, start.params)

    y = difference(outcome.grads, start.grads)
    curvature = dot(s, y)
    has_curvature = (curvature > 0) & (curvature < jnp.inf)
    history_length = jnp.where(has_curvature, increment(history_length), history_length)
    # Forget the history after a failure, unless the cause was a batch that is not finite.
    history_length = jnp.where(is_finite & is_stuck, 0, history_length)
    idle_steps = jnp.where(is_finite, _idle_steps(idle_steps, start, s, outcome.value), idle_steps)
    return _Assessment(is_finite & ~is_stuck, y, has_curvature, history_length, idle_steps)


def _idle_steps(so_far: Count, start: Point, move: Named, value: Scalar) -> Count:
    """Count the steps that did not lower the loss. A clear decrease resets the count."""
    decrease = start.value - value.astype(start.value.dtype)
    # A move within the last bits of the parameters shows that the slope is mere noise too.
    last_bits = (16 * jnp.finfo(x.dtype).eps * x for x in start.params.values())
    is_noise = global_norm(move.values()) <= global_norm(last_bits)
    weight = jnp.where(is_noise, _MAX_IDLE_STEPS // 5, 1)
    idle_steps = jnp.where(decrease > 0, so_far, so_far + weight)
    idle_steps = jnp.minimum(idle_steps, _MAX_IDLE_STEPS)
    return jnp.where(decrease > _rounding_error(start.value), 0, idle_steps)


def _rounding_error(value: Scalar) -> Scalar:
    return _RELATIVE_ERROR[jnp.finfo(value.dtype).bits] * abs(value)
