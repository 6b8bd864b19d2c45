"""Transforms that treat each element by itself and remember nothing."""

import jax.numpy as jnp

from .._base import AbstractTransform, Hyper, Leaf, required_hyper
from .._math import Slots, Tensor


class Scale(AbstractTransform):
    """Multiply the gradient by `step_size`, which cannot be negative.

    The optimizer at the end of a `Chain` supplies the minus sign, so optax's
    `scale(-0.1)` is `SGD(0.1)` here. A negative value raises a `ValueError` if it is concrete. If
    it is traced or comes from a plain function, the result is NaN rather than a step uphill.

    Example:
        ```python
        opt = eqopt.Chain(eqopt.Scale(1 / 32), eqopt.SGD(0.1)).init(model)
        ```
    """

    step_size: Hyper = required_hyper(at_least=0)

    elementwise = True

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return True

    def update_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        return jnp.where(self.step_size < 0, jnp.nan, self.step_size) * grad, state


class ZeroNans(AbstractTransform):
    """Replace each NaN element by zero. Infinities stay; `ClipByValue` bounds those.

    Example:
        ```python
        opt = eqopt.Chain(eqopt.ZeroNans(), eqopt.Adam(1e-3)).init(model)
        ```
    """

    elementwise = True

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return True

    def update_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        return jnp.where(jnp.isnan(grad), 0, grad), state
