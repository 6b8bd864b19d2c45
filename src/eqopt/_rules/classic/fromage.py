"""Descent by a fixed share of each layer's norm."""

from dataclasses import KW_ONLY

import jax.numpy as jnp

from ..._base import AbstractRule, Hyper, Leaf, hyper, required_hyper
from ..._math import NoSlots, Tensor, divide, norm


class Fromage(AbstractRule[NoSlots]):
    r"""Change each layer by a fraction $\eta$ of its norm, and correct for the norm's growth.

    $$\theta \leftarrow \frac{1}{\sqrt{1 + \eta^2}}
    \left( \theta - \eta \frac{\|\theta\|}{\|g\|} g \right)$$

    Layers stacked by `vmap` each have their own norms. It holds no state.

    Bernstein et al., [On the distance between two neural networks and the stability of
    learning](https://arxiv.org/abs/2002.03432), 2020.

    Attributes:
        min_norm: A lower bound on both norms. A layer that starts at zero grows from this size by a
            factor of at most $1 + \eta$ a step. With 0, the ratio is 1 where either norm is zero,
            as in the authors' code.

    Example:
        ```python
        opt = eqopt.Fromage(0.01).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    min_norm: Hyper = hyper(1e-6, at_least=0)

    # Its shrinking of the weights cannot be separated from its step, as `Cautious` would need.
    traits = ("solves",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> NoSlots:
        return {}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: NoSlots, leaf: Leaf
    ) -> tuple[Tensor, NoSlots]:
        param_norm = jnp.maximum(norm(param, leaf.axes.layer), self.min_norm)
        grad_norm = jnp.maximum(norm(grad, leaf.axes.layer), self.min_norm)
        direction = jnp.where(param_norm == 0, grad, param_norm * divide(grad, grad_norm))
        return (param - self.learning_rate * direction) / jnp.hypot(1, self.learning_rate), state
