"""Wrappers that skip a step whose gradient is not finite."""

from dataclasses import KW_ONLY
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from ..._base import AbstractWrapper, Context, Hyper, Inner, Leaf, hyper, tracked
from ..._math import (
    Count,
    Flag,
    Named,
    Scalar,
    increment,
    is_inexact,
    select,
    times,
    widened,
)
from ..refusals import USES_LOSS

_LEAST_SCALE = 2.0**-7  # any less, and float16 would lose the gradients of an ordinary loss
_LARGEST_SCALE = 2.0**100
_FLOAT16_OVERFLOW = 65520  # the least number that rounds to infinity


class AbstractGuard(AbstractWrapper[Inner]):
    """Runs `inner` only on finite input, and counts the steps that it skips."""

    skipped: Count = tracked(0)
    skipped_in_a_row: Count = tracked(0)

    moves_weights = False

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        inputs = list(grads.values())
        if self.within("value"):
            inputs.append(ctx.value)
        finite = ctx.all_finite(inputs)
        moved, inner, applied = ctx.run(self.inner, grads, params, when=finite)

        if results := self.evolve(inner=inner)._results_to_check(params, moved, ctx):
            finite &= ctx.all_finite(results)
            applied &= finite
            moved = select(finite, moved, params)
            # Undoing an accumulation would keep the gradient that overflowed for ever.
            if not self.within("accumulates"):
                inner = select(finite, inner, self.inner)
        guard = self.evolve(
            inner=inner,
            skipped=jnp.where(finite, self.skipped, increment(self.skipped)),
            skipped_in_a_row=jnp.where(finite, 0, increment(self.skipped_in_a_row)),
        )
        return moved, guard, applied

    def report(self, metrics: dict[str, Array]) -> dict[str, Array]:
        if "has_updated" in metrics:  # the inner optimizer does not know of a skipped step
            metrics["has_updated"] &= self.skipped_in_a_row == 0
        return metrics

    def _results_to_check(self, params: Named, moved: Named, ctx: Context) -> list[Array]:
        """The arrays that can overflow even though the gradient is finite."""
        results = []
        for name, old in params.items():
            if ctx.parameters[name].dtype == jnp.float16:
                results.append(_overflow(old, moved[name]))
        # A product with the Hessian is scaled like the gradient, but may be larger.
        for rule in self.within("hvp"):
            results += [x for x in jax.tree.leaves(rule.state) if is_inexact(x)]
        return results


def _overflow(old: Array, new: Array) -> Array:
    """Infinite where a finite weight has left the range of float16, and zero elsewhere."""
    return jnp.where(jnp.isfinite(old) & ~(abs(new) < _FLOAT16_OVERFLOW), jnp.inf, 0)


class SkipNonFinite(AbstractGuard[Inner]):
    """Skip any step whose gradient holds inf or NaN, with no limit on the number of skips.

    A skipped step changes neither the parameters nor the inner state. `metrics()` counts
    them as `skipped` and `skipped_in_a_row`; watch the second to detect a run that no longer makes
    any updates. It also skips a step that would take a float16 weight out of range, and one whose
    estimate of the curvature, as in `Sophia`, is not finite.

    Example:
        ```python
        opt = eqopt.SkipNonFinite(eqopt.AdamW(1e-3)).init(model)
        ```
    """

    traits = ("guards", "spans_shards")
    refuses = USES_LOSS

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return True


class LossScale(AbstractGuard[Inner]):
    """Dynamic loss scaling, which keeps small float16 gradients from underflowing.

    `descend` scales the loss and unscales the gradient by itself. With `step`, take the
    gradient of `opt.scale(loss)`. A step that overflows is skipped, as by `SkipNonFinite`,
    and multiplies the scale by `backoff_factor`; `growth_interval` finite steps in a row
    multiply it by `growth_factor`. `metrics()` shows it as `loss_scale`. It never falls
    below $2^{-7}$, unless `init_scale` is lower.

    Micikevicius et al., [Mixed precision training](https://arxiv.org/abs/1710.03740), 2018.

    Example:
        ```python
        opt = eqopt.LossScale(eqopt.Adam(1e-3)).init(model)
        model, opt, loss = opt.descend(loss_fn, model, batch)
        ```
    """

    _: KW_ONLY
    init_scale: Hyper = hyper(2.0**15, above=0, initial=True)
    growth_factor: Hyper = hyper(2.0, at_least=1)
    backoff_factor: Hyper = hyper(0.5, above=0, at_most=1)
    growth_interval: Hyper = hyper(2000, at_least=1, integer=True)

    loss_scale: Scalar = tracked(None, key="scale")
    _finite_in_a_row: Count = tracked(0)

    traits = ("guards", "spans_shards")
    refuses = {"scales_loss": ("a loss has one scale", "Keep one of them.")}

    def scale(self, loss: ArrayLike) -> Scalar:
        """The loss to differentiate for `step`: `loss` times the scale, in at least float32."""
        if self.loss_scale is None:
            raise TypeError("This LossScale has no state yet: opt = opt.init(model).")
        return times(self.loss_scale, widened(loss))

    def loss_factor(self) -> Scalar:
        return self.loss_scale

    def start(self, params: Named, ctx: Context) -> Self:
        return self.evolve(loss_scale=self.init_scale)

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return True

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        params, guard, applied = super().apply(grads, params, ctx)
        finite = guard.skipped_in_a_row == 0
        streak = jnp.where(finite, self._finite_in_a_row + 1, 0)
        grows = streak >= self.growth_interval
        factor = jnp.where(finite, jnp.where(grows, self.growth_factor, 1), self.backoff_factor)
        scale = factor * self.loss_scale
        scale = jnp.clip(scale, jnp.minimum(self.init_scale, _LEAST_SCALE), _LARGEST_SCALE)
        streak = jnp.where(grows, 0, streak)
        return params, guard.evolve(loss_scale=scale, _finite_in_a_row=streak), applied
