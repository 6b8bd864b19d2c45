"""What a line search keeps from its last step: a report, and the value and gradient."""

from collections.abc import Collection
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._core.annotations import Count, Named, Scalar, Slots
from .._core.arrays import widest_real_dtype
from .._core.leaf import Leaf
from .._core.numerics import all_finite
from .._core.optimizer import AbstractOptimizer
from .._core.part import Trait, tracked
from .line import Outcome


class AbstractSearch(AbstractOptimizer):
    """An optimizer that ends its step with a line search."""

    _search_failed: Bool[Array, ""] = tracked(False)
    _search_trials: Count = tracked(0)
    _step_size: Scalar = tracked(None)
    # `init` cannot know the dtype of the loss, so the value is held as wide as JAX allows.
    _value: Scalar = tracked(None)
    _value_bits: Count = tracked(0)  # its true width, or 0 while no pair is stored

    def _stores_grad(self) -> bool:
        return True

    def _traits(self) -> Trait:
        return Trait.NEEDS_LOSS | Trait.SEARCHES

    def _init_leaf(self, param: Array, leaf: Leaf) -> Slots:
        return {"grad": jnp.zeros_like(param)} if self._stores_grad() else {}

    def _start(self, params: Named) -> Self:
        dtype = widest_real_dtype(param.dtype for param in self._layout.trainable.values())
        return self._with(_step_size=jnp.zeros((), dtype), _value=jnp.zeros((), float))

    def _own_metrics(self, count: Count) -> dict[str, Array]:
        return super()._own_metrics(count) | {
            "search_failed": self._search_failed,
            "search_trials": self._search_trials,
            "step_size": self._step_size,
        }

    def _carried(self, donor: Any, names: Collection[str]) -> Self:
        scalars = {f: getattr(donor, f).astype(getattr(self, f).dtype) for f in self._scalars()}
        is_complete = set(names) == set(self._layout.trainable)
        if not is_complete or donor._layout.params != self._layout.params:
            scalars["_value_bits"] = self._value_bits
        return self._with(**scalars)

    def _after(self, outcome: Outcome, loss_dtype: Any) -> Self:
        search = self._with(
            _search_failed=~outcome.found,
            _search_trials=outcome.trials,
            _step_size=outcome.step.astype(self._step_size.dtype),
        )
        if not self._stores_grad():
            return search
        # A stored NaN would be handed back for ever, even once the data are mended.
        usable = all_finite([outcome.value, *outcome.grads.values()])
        old = self._slot("grad")
        return search._with(
            _value=jnp.where(usable, outcome.value.astype(self._value.dtype), self._value),
            _value_bits=jnp.where(usable, jnp.int32(jnp.finfo(loss_dtype).bits), 0),
        )._with_slots(grad={n: jnp.where(usable, g, old[n]) for n, g in outcome.grads.items()})
