"""AdamW on a gradient with reduced variance."""

from dataclasses import KW_ONLY

import jax.numpy as jnp

from ..._base import AbstractRule, Hyper, Leaf, Selector, hyper, selector
from ..._math import Moments, Tensor, adam_direction, norm, with_decay, zero_moments


class MARSState(Moments):
    last_grad: Tensor


class MARS(AbstractRule[MARSState]):
    r"""AdamW on the gradient plus a fraction of its latest change, clipped for each layer.

    $$c = g_t + \gamma \frac{\beta_1}{1 - \beta_1} (g_t - g_{t-1}), \qquad
    \tilde c = \frac{c}{\max(1, \|c\|)}, \qquad \theta \leftarrow \theta - \eta \left(
    \frac{\hat m}{\sqrt{\hat v} + \epsilon} + \lambda \theta \right)$$

    $m$ and $v$ are Adam's moments of $\tilde c$, and $g_0 = 0$. This is the paper's
    approximate MARS-AdamW: $g_{t-1}$ is from the previous batch, so a step takes one
    gradient. It treats all parameters alike. The package pytorch-optimizer gives vectors plain
    AdamW by default, which you can reproduce with `Groups`. The package heavyball does not clip.

    Yuan et al., [MARS: unleashing the power of variance reduction for training large
    models](https://arxiv.org/abs/2411.10438), 2024.

    Attributes:
        no_decay: A selector for the parameters that are exempt from `weight_decay`, $\lambda$.

    Example:
        ```python
        opt = eqopt.MARS(3e-3, weight_decay=0.01).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = hyper(3e-3, at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.95, at_least=0, below=1)
    b2: Hyper = hyper(0.99, at_least=0, below=1)
    gamma: Hyper = hyper(0.025, at_least=0)
    eps: Hyper = hyper(1e-8, at_least=0)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()

    decoupled_decay = True
    traits = ("squares",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> MARSState:
        return {**zero_moments(param), "last_grad": jnp.zeros_like(param)}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: MARSState, leaf: Leaf
    ) -> tuple[Tensor, MARSState]:
        c = grad + self.gamma * self.b1 / (1 - self.b1) * (grad - state["last_grad"])
        c /= jnp.maximum(1, norm(c, leaf.axes.layer))
        direction, moments = adam_direction(c, state, leaf.count, self.b1, self.b2, self.eps)
        direction = with_decay(direction, param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * direction, {**moments, "last_grad": grad}
