"""Adam for games, which anticipates its next step."""

from dataclasses import KW_ONLY

import jax.numpy as jnp

from ..._base import AbstractRule, Hyper, Leaf, hyper, option, required_hyper
from ..._math import Moments, Tensor, adam_direction, zero_moments


class OptimisticState(Moments):
    previous: Tensor


class OptimisticAdam(AbstractRule[OptimisticState]):
    r"""Adam that extrapolates its direction $u$, which damps the cycles of min-max training.

    $$u_t = \frac{\hat m}{\sqrt{\hat v + \bar\epsilon} + \epsilon}, \qquad
    \theta \leftarrow \theta - \eta \left( \alpha u_t + \beta (u_t - u_{t-1}) \right)$$

    The first step has no second term. This is optax's `optimistic_adam_v2`; the paper has
    `nesterov=False`. Negate the gradient of the player who maximises.

    Daskalakis et al., [Training GANs with optimism](https://arxiv.org/abs/1711.00141), 2018.

    Example:
        ```python
        opt = eqopt.OptimisticAdam(1e-4, b1=0.5).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    alpha: Hyper = hyper(1.0, at_least=0)
    beta: Hyper = hyper(1.0, at_least=0)
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    nesterov: bool = option(True)

    elementwise = True
    traits = ("squares",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> OptimisticState:
        return {**zero_moments(param), "previous": jnp.zeros_like(param)}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: OptimisticState, leaf: Leaf
    ) -> tuple[Tensor, OptimisticState]:
        direction, moments = adam_direction(
            grad, state, leaf.count, self.b1, self.b2, self.eps, self.eps_root, self.nesterov
        )
        change = jnp.where(leaf.count == 1, 0, direction - state["previous"])
        step = self.learning_rate * (self.alpha * direction + self.beta * change)
        return param - step, {**moments, "previous": direction}
