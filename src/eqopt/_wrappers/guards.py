"""Optimizers that skip bad gradients, and the tests that spot them."""

from dataclasses import KW_ONLY
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from .._core.annotations import Count, Flag, Named, Scalar
from .._core.arrays import dtype_of, is_inexact, is_numeric, own_copy
from .._core.checks import layout_of
from .._core.hyper import Hyper, hyper
from .._core.numerics import all_finite, increment, squared_global_norm, times
from .._core.objective import Context, widened
from .._core.part import Trait, tracked
from .._core.wrapper import AbstractWrapper, apply_if, refuse, refuse_loss_evaluation


def skip_not_finite(grads: PyTree) -> tuple[Array, dict[str, Array]]:
    """A `should_skip` for `MultiSteps`: skip if any element is inf or NaN.

    Returns:
        The decision, and a dict with `should_skip` and `num_not_finite`, a count of elements.
    """
    counts = (jnp.sum(~jnp.isfinite(x), dtype=jnp.int32) for x in _floats(grads))
    num_not_finite = sum(counts, jnp.zeros((), jnp.int32))
    skip = num_not_finite > 0
    return skip, {"should_skip": skip, "num_not_finite": num_not_finite}


def skip_large_updates(
    grads: PyTree, max_squared_norm: ArrayLike
) -> tuple[Array, dict[str, Array]]:
    """A `should_skip` for `MultiSteps`: skip unless the squared norm is below the limit.

    That skips inf and NaN too. Bind the limit with `functools.partial`.

    Returns:
        The decision, and a dict with `should_skip` and `norm_squared`.
    """
    scaled, scale = squared_global_norm(_floats(grads))
    norm_squared = scaled / scale / scale
    skip = ~(norm_squared < jnp.asarray(max_squared_norm, norm_squared.dtype))
    return skip, {"should_skip": skip, "norm_squared": norm_squared}


def _floats(tree: PyTree) -> list[Array]:
    leaves = jax.tree.leaves(tree)
    numbers = [
        jnp.asarray(x) for x in leaves if is_numeric(x) and jnp.issubdtype(dtype_of(x), jnp.number)
    ]
    return [x if is_inexact(x) else x.astype(float) for x in numbers]


class AbstractGuard(AbstractWrapper):
    _skipped: Count = tracked(0)
    _skipped_in_a_row: Count = tracked(0)

    def _apply_if_finite(
        self, grads: Named, params: Named, context: Context
    ) -> tuple[Named, Self, Flag]:
        finite = all_finite(grads.values())
        params, inner, applied = apply_if(finite, self.inner, grads, params, context)
        guard = self._with(
            inner=inner,
            _skipped=jnp.where(finite, self._skipped, increment(self._skipped)),
            _skipped_in_a_row=jnp.where(finite, 0, increment(self._skipped_in_a_row)),
        )
        return params, guard, applied

    def _own_metrics(self, count: Count) -> dict[str, Array]:
        return {"skipped": self._skipped, "skipped_in_a_row": self._skipped_in_a_row}

    def _metrics(self, count: Count) -> dict[str, Array]:
        metrics = super()._metrics(count)
        if "has_updated" in metrics:  # the inner optimizer never heard of a skipped step
            metrics["has_updated"] &= self._skipped_in_a_row == 0
        return metrics


class SkipNonFinite(AbstractGuard):
    """Skip any step whose gradient holds inf or NaN, however many there are.

    A skipped step changes neither the parameters nor the inner state. `metrics()` counts
    them as `skipped` and `skipped_in_a_row`; watch the second to stop a dead run.

    Example:
        ```python
        opt = eqopt.SkipNonFinite(eqopt.AdamW(1e-3)).init(model)
        ```
    """

    def __check_init__(self) -> None:
        refuse_loss_evaluation(self)

    def _traits(self) -> Trait:
        return Trait.GUARDS

    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        return self._apply_if_finite(grads, params, context)


class LossScale(AbstractGuard):
    """Dynamic loss scaling, which keeps small float16 gradients from underflowing.

    `descend` scales the loss and unscales the gradient by itself. With `step`, take the
    gradient of `opt.scale(loss)`. A step that overflows is skipped, as by `SkipNonFinite`,
    and multiplies the scale by `backoff_factor`; `growth_interval` finite steps in a row
    multiply it by `growth_factor`. `metrics()` shows it as `loss_scale`.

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

    _scale: Scalar = tracked(None)
    _finite_in_a_row: Count = tracked(0)

    def __check_init__(self) -> None:
        refuse(self, Trait.SCALES_LOSS, "a loss has one scale", "Keep one of them.")

    def scale(self, loss: ArrayLike) -> Scalar:
        """The loss to differentiate for `step`: `loss` times the scale, in at least float32."""
        layout_of(self)
        return times(self._scale, widened(loss))

    def _traits(self) -> Trait:
        return Trait.GUARDS | Trait.SCALES_LOSS

    def _start(self, params: Named) -> Self:
        return self._with(_scale=own_copy(self._at(self.count).init_scale))

    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        now = self._at(self.count)
        params, guard, applied = self._apply_if_finite(grads, params, context)
        finite = guard._skipped_in_a_row == 0
        streak = jnp.where(finite, self._finite_in_a_row + 1, 0)
        grows = streak >= now.growth_interval
        grown = jnp.where(grows, times(now.growth_factor, self._scale), self._scale)
        scale = jnp.where(finite, grown, times(now.backoff_factor, self._scale))
        # A scale of 0 or inf could never recover.
        scale = jnp.clip(scale, 2.0**-24, 2.0**100)
        return (
            params,
            guard._with(_scale=scale, _finite_in_a_row=jnp.where(grows, 0, streak)),
            applied,
        )

    def _own_metrics(self, count: Count) -> dict[str, Array]:
        return super()._own_metrics(count) | {"loss_scale": self._scale}
