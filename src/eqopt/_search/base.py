"""What a line search keeps from its last step: a report, and the value and gradient."""

from collections.abc import Set
from typing import NotRequired, Self, TypedDict

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._engine import AbstractOptimizer, Context, tracked
from .._math import Count, Named, Scalar, Tensor, all_finite, select, widest_real_dtype
from .line import Outcome


class StoredGradient(TypedDict):
    grad: NotRequired[Tensor]


class AbstractSearch(AbstractOptimizer):
    """An optimizer that ends its step with a line search."""

    search_failed: Bool[Array, ""] = tracked(False)
    search_trials: Count = tracked(0)
    step_size: Scalar = tracked(None)
    # `init` cannot know the dtype of the loss, so the value is held as wide as JAX allows.
    _value: Scalar = tracked(None)
    _value_bits: Count = tracked(0)  # its true width, or 0 while no pair is stored

    needs = ("loss",)

    def start(self, params: Named, ctx: Context) -> Self:
        dtype = widest_real_dtype(x.dtype for x in params.values())
        return self.evolve(step_size=jnp.zeros((), dtype), _value=jnp.zeros((), float))

    def carry_from(self, old: Self, fresh: Set[str], changed: Set[str]) -> Self:
        search = super().carry_from(old, fresh, changed)  # pyright: ignore[reportAttributeAccessIssue]
        return search.evolve(_value_bits=self._value_bits) if fresh or changed else search

    def _after(self, outcome: Outcome, ctx: Context) -> Self:
        search = self.evolve(
            search_failed=~outcome.found, search_trials=outcome.trials, step_size=outcome.step
        )
        if not (old := ctx.slot(self, "grad")):
            return search
        # A stored NaN would be handed back for ever, even once the data are mended.
        usable = all_finite([outcome.value, *outcome.grads.values()])
        return ctx.with_slots(search, grad=select(usable, outcome.grads, old)).evolve(
            _value=jnp.where(usable, outcome.value.astype(self._value.dtype), self._value),
            _value_bits=jnp.where(usable, jnp.int32(jnp.finfo(ctx.value.dtype).bits), 0),
        )
