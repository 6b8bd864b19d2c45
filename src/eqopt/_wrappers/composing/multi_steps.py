"""Gradient accumulation."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Self, TypedDict

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ..._base import (
    AbstractWrapper,
    Context,
    Hyper,
    Inner,
    Leaf,
    Trait,
    option,
    required_hyper,
    tracked,
)
from ..._math import Count, Flag, Named, Scalar, Tensor, divide, run_if, select, show, times


class Accumulator(TypedDict):
    acc_grads: Tensor


class MultiSteps(AbstractWrapper[Inner, Accumulator]):
    """Accumulate `every_k` gradients, then pass their mean to `inner` for one update.

    In between, the parameters are returned exactly unchanged and `inner` does not run. With
    `step(..., weight=n)` the mean, or the sum, is weighted.

    Attributes:
        every_k: An integer, or a function of the number of updates so far.
        use_grad_mean: If false, pass the sum instead of the mean.
        should_skip: Takes the gradients and returns `(skip, info)`, as `skip_not_finite`
            and `skip_large_updates` do. A skipped gradient does not count towards `every_k`.
        has_updated: Whether its last step updated the parameters. If an outer wrapper such as
            `SkipNonFinite` skipped the step, only `metrics()` shows that.
        mini_step: The number of gradients accumulated since the last update.

    Example:
        ```python
        opt = eqopt.MultiSteps(eqopt.AdamW(1e-3), 4).init(model)
        model, opt = opt.step(grads, model)
        assert not opt.has_updated and opt.mini_step == 1
        ```
    """

    every_k: Hyper = required_hyper(at_least=1, integer=True)
    _: KW_ONLY
    use_grad_mean: bool = option(True)
    should_skip: Callable | None = option(None)

    has_updated: Bool[Array, ""] = tracked(False)
    mini_step: Count = tracked(0)
    _weight: Scalar = tracked(0.0)  # the total weight of the accumulated gradients
    _holds_sum: Bool[Array, ""] = tracked(False)  # `use_grad_mean` may change midway
    _value: Scalar | None = tracked(None)  # their loss, if an inner optimizer needs it

    moves_weights = False
    skips_itself = True
    elementwise = True
    exact_slots = ("acc_grads",)

    @property
    def traits(self) -> tuple[Trait, ...]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return ("accumulates",) if self.should_skip is None else ("accumulates", "guards")

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Accumulator:
        return {"acc_grads": jnp.zeros_like(param)}

    def start(self, params: Named, ctx: Context) -> Self:
        return self.evolve(_value=jnp.zeros((), float) if self.within("value") else None)

    def has_pending_gradients(self) -> Flag:
        return self.mini_step > 0

    def upgrade(self, ctx: Context) -> dict[str, Array]:
        return {
            "weight": self.mini_step.astype(float),
            "holds_sum": jnp.array(not self.use_grad_mean),
        }

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        accepted = ctx.when & self._accepts(grads, ctx)
        weight = 1.0 if ctx.weight is None else ctx.weight
        total = self._weight + weight
        # The slot holds a running mean, since a sum of finite gradients could overflow.
        normaliser = jnp.ones_like(total)
        if self.use_grad_mean:
            normaliser = divide(normaliser, total)
        old_share = jnp.where(self._holds_sum, 1, self._weight) * normaliser
        new_share = weight * normaliser
        _, opt = ctx.map(self, MultiSteps._accumulate, grads, old_share, new_share, when=accepted)
        value = None
        if self._value is not None:
            value = _blend(self._value, old_share, ctx.value, new_share)

        is_full = accepted & (self.mini_step + 1 >= self.every_k)
        accumulated = ctx.slot(opt, "acc_grads")
        inner_weight = None if ctx.weight is None else total
        params, inner, applied = ctx.run(
            self.inner, accumulated, params, is_full, value=value, weight=inner_weight
        )
        # The count is never negative. The test makes XLA wait until `inner` has read the
        # gradients, so that it can zero them in place and needs no copy.
        is_spent = is_full & (inner.count >= 0)
        emptied = run_if(is_spent, lambda xs: jax.tree.map(jnp.zeros_like, xs), accumulated)

        # These fields advance with each accepted gradient, and return to zero after an update.
        progress = {"mini_step": self.mini_step + 1, "_weight": total, "_value": value}
        progress = select(accepted, progress, {name: getattr(self, name) for name in progress})
        opt = ctx.with_slots(opt, acc_grads=emptied).evolve(
            inner=inner,
            has_updated=select(ctx.when, applied, self.has_updated),
            _holds_sum=jnp.where(accepted, not self.use_grad_mean, self._holds_sum),
            **jax.tree.map(lambda x: jnp.where(is_full, 0, x), progress),
        )
        return params, opt, applied

    def _accumulate(
        self, grad: Tensor, old_share: Scalar, new_share: Scalar, state: Accumulator, leaf: Leaf
    ) -> tuple[Tensor, Accumulator]:
        return grad, {"acc_grads": _blend(state["acc_grads"], old_share, grad, new_share)}

    def _accepts(self, grads: Named, ctx: Context) -> Flag:
        if self.should_skip is None:
            return True
        verdict = self.should_skip(ctx.as_model(grads))
        if not (isinstance(verdict, tuple) and len(verdict) == 2 and jnp.shape(verdict[0]) == ()):
            raise TypeError(
                f"should_skip must return (skip, info) with a scalar skip, not {show(verdict)}."
            )
        return jnp.logical_not(verdict[0])


def _blend(old: Array, old_share: Scalar, new: Array, new_share: Scalar) -> Array:
    """A weighted sum. A batch of weight 0 adds nothing, even if its mean gradient is NaN."""
    return times(old_share, old) + times(new_share, jnp.where(new_share == 0, 0, new))
