"""Transforms that bound gradients."""

import math
from typing import Self

import jax.numpy as jnp

from .._base import (
    AbstractTransform,
    AbstractTreeTransform,
    Context,
    Hyper,
    Leaf,
    hyper,
    required_hyper,
    tracked,
)
from .._math import (
    Named,
    Scalar,
    Slots,
    Tensor,
    clip,
    divide,
    norm,
    times,
    with_global_norm_at_most,
)


class ClipByGlobalNorm(AbstractTreeTransform):
    r"""Shrink all gradients together so that their joint norm is at most `max_norm`.

    $$g \leftarrow g \min(1, c / \lVert g \rVert)$$

    The norm before clipping appears in `metrics()` as `grad_norm`; `max_norm=math.inf`
    logs it without clipping. A non-finite gradient stays non-finite.

    Pascanu et al., [On the difficulty of training recurrent neural
    networks](https://arxiv.org/abs/1211.5063), 2013.

    Example:
        ```python
        opt = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.Adam(1e-3)).init(model)
        ```
    """

    max_norm: Hyper = required_hyper(at_least=0, at_most=math.inf)
    grad_norm: Scalar = tracked(0.0)

    traits = ("spans_shards",)

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return True

    def apply(self, grads: Named, params: Named | None, ctx: Context) -> tuple[Named, Self]:
        if ctx.shards:
            grad_norm = ctx.norm(grads)
            factor = jnp.where(grad_norm <= self.max_norm, 1, divide(self.max_norm, grad_norm))
            grads = {name: times(factor, grad) for name, grad in grads.items()}
        else:
            grads, grad_norm = with_global_norm_at_most(grads, self.max_norm)
        return grads, self.evolve(grad_norm=grad_norm)


class ClipByValue(AbstractTransform):
    """Clip each element of the gradient to `[-max_delta, max_delta]`.

    The real and imaginary parts of a complex gradient are clipped separately.

    Example:
        ```python
        opt = eqopt.Chain(eqopt.ClipByValue(0.5), eqopt.SGD(0.1)).init(model)
        ```
    """

    max_delta: Hyper = required_hyper(at_least=0, at_most=math.inf)

    elementwise = True

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return True

    def update_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        return clip(grad, self.max_delta), state


class AdaptiveClip(AbstractTransform):
    r"""Bound each output unit's gradient by the norm of that unit's weights.

    $$g_i \leftarrow g_i \min\left(1,
    \frac{c \max(\lVert \theta_i \rVert, \epsilon)}{\lVert g_i \rVert}\right)$$

    $c$ is `clipping`. A unit is a row of an `(out, in)` matrix or one filter of a
    convolution. A bias or another vector counts as a single unit.

    Brock et al., [High-performance large-scale image recognition without
    normalization](https://arxiv.org/abs/2102.06171), 2021.

    Example:
        ```python
        opt = eqopt.Chain(eqopt.AdaptiveClip(0.01), eqopt.SGD(0.1)).init(model)
        ```
    """

    clipping: Hyper = required_hyper(at_least=0)
    eps: Hyper = hyper(1e-3, at_least=0)

    needs_params = True

    def start(self, params: Named, ctx: Context) -> Self:
        for name in params:
            ctx.parameters[name].axes.require_known(type(self).__name__, name)
        return self

    def update_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        unit = leaf.axes.inputs or leaf.axes.layer
        limit = self.clipping * jnp.maximum(norm(param, unit), self.eps)
        size = norm(grad, unit)
        fits = size <= limit
        # Divide first, since limit / size can underflow.
        return jnp.where(fits, grad, grad / jnp.where(fits, 1, size) * limit), state
