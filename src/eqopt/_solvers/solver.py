"""The base classes of solvers, and what they report to `minimize`."""

import abc
from collections.abc import Set
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._base import AbstractOptimizer, Context, tracked
from .._math import (
    Count,
    Flag,
    Named,
    Scalar,
    Tensor,
    all_finite,
    is_traced,
    select,
    widest_real_dtype,
)
from .searches.line import Outcome


class Evaluation(NamedTuple):
    """What a solver's last step found out about the loss, so that it need not be evaluated again.

    Attributes:
        value: The loss where the step ended.
        grads: The gradient by name, or an empty dict if the solver keeps none.
        is_valid: False before the first step, and after one that ended on inf or NaN.
        grads_are_from_start: Whether `grads` is the gradient where the step began, and not where
            it ended.
        is_minimum: Whether the solver's own model of the loss shows that no step can lower the loss
            by more than rounding error, however the parameters are scaled. With `None`, `minimize`
            examines the Hessian itself.
    """

    value: Scalar
    grads: Named
    is_valid: Flag = True
    grads_are_from_start: bool = False
    is_minimum: Flag | None = None


class AbstractSolver(AbstractOptimizer):
    """An optimizer that tries out steps on the loss, and takes only one that lowers it.

    To write one, derive from this class and from `AbstractTreeRule` or `AbstractWrapper`.
    `minimize` uses the fields and methods below to tell when no more progress can be made. If your
    method only chooses a direction, derive from `AbstractWolfeSolver` instead.

    Attributes:
        search_failed: Whether the last step found no lower loss. Set it in `apply`.
        search_trials: How many points the last step tried. Set it in `apply`.
    """

    search_failed: Bool[Array, ""] = tracked(False)
    search_trials: Count = tracked(0)

    @abc.abstractmethod
    def last_evaluation(self, ctx: Context) -> Evaluation | None:
        """What the last step found out about the loss, or `None` if it keeps nothing."""

    def restarted(self) -> Self:
        """A copy with its history cleared, for use after `minimize` has moved the parameters."""
        return self


class StoredGradient(TypedDict):
    grad: NotRequired[Tensor]


class AbstractLineSearch(AbstractSolver):
    """A solver that ends each step with a line search.

    If it has the slot `grad`, it stores the loss and the gradient at the point that it accepted.
    """

    step_size: Scalar = tracked(None)
    # `init` cannot know the dtype of the loss, so the value is stored in JAX's widest float.
    _value: Scalar = tracked(None)
    _value_bits: Count = tracked(0)  # the width of the loss's dtype, or 0 while nothing is stored

    needs = ("loss",)

    def start(self, params: Named, ctx: Context) -> Self:
        dtype = widest_real_dtype(x.dtype for x in params.values())
        return self.evolve(step_size=jnp.zeros((), dtype), _value=jnp.zeros((), float))

    def carry_from(self, old: Any, fresh: Set[str], changed: Set[str]) -> Self:
        search = super().carry_from(old, fresh, changed)
        if fresh or changed:  # the stored value is that of another model
            return search.evolve(_value_bits=self._value_bits)
        return search

    def last_evaluation(self, ctx: Context) -> Evaluation | None:
        value, bits = self._value, self._value_bits
        if not is_traced(bits) and bits:
            value = value.astype(f"float{bits}")
        return Evaluation(value, ctx.slot(self, "grad"), is_valid=bits > 0)

    def _with_outcome(self, outcome: Outcome, ctx: Context) -> Self:
        """A copy that reports how a search ended, and keeps the loss and gradient there."""
        search = self.evolve(
            search_failed=~outcome.found, search_trials=outcome.trials, step_size=outcome.step
        )
        old_grads = ctx.slot(self, "grad")
        if not old_grads:
            return search
        # A stored NaN would be reused at every later step, even after the data were fixed.
        is_usable = all_finite([outcome.value, *outcome.grads.values()])
        search = ctx.with_slots(search, grad=select(is_usable, outcome.grads, old_grads))
        return search.evolve(
            _value=jnp.where(is_usable, outcome.value.astype(self._value.dtype), self._value),
            _value_bits=jnp.where(is_usable, jnp.int32(jnp.finfo(ctx.value.dtype).bits), 0),
        )
