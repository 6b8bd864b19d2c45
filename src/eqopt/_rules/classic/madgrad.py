"""Dual averaging with momentum and a cube root."""

from dataclasses import KW_ONLY
from typing import TypedDict

import jax.numpy as jnp

from ..._base import AbstractRule, Hyper, Leaf, Selector, hyper, required_hyper, selector
from ..._math import Magnitudes, Tensor, abs2, divide, with_decay


class MADGRADState(TypedDict):
    grad_sum_sq: Magnitudes
    s: Tensor
    x0: Tensor


class MADGRAD(AbstractRule[MADGRADState]):
    r"""Adagrad in its dual-averaging form, with momentum and more weight on late gradients.

    $$s \leftarrow s + \eta \sqrt t \, g, \qquad v \leftarrow v + \eta \sqrt t \, |g|^2, \qquad
    \theta \leftarrow \mu \theta + (1 - \mu)
    \left( \theta_0 - \frac{s}{\sqrt[3]{v} + \epsilon} \right)$$

    $\mu$ is `momentum`. As in optax, $\epsilon$ is also added to $\eta$, but here a learning rate
    of 0 stays 0. The weights are computed from the sums, so `Storage` does not compress this rule's
    state.

    Defazio and Jelassi, [Adaptivity without compromise](https://arxiv.org/abs/2101.11075),
    2021.

    Attributes:
        weight_decay: The multiple of the weights that is added to $g$.
        no_decay: A selector for the parameters that are exempt from weight decay.

    Example:
        ```python
        opt = eqopt.MADGRAD(1e-2).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    momentum: Hyper = hyper(0.9, at_least=0, below=1)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()
    eps: Hyper = hyper(1e-6, at_least=0)

    elementwise = True
    exact_slots = ("grad_sum_sq", "s", "x0")
    traits = ("squares", "solves")

    def init_leaf(self, param: Tensor, leaf: Leaf) -> MADGRADState:
        return {"grad_sum_sq": jnp.zeros_like(param.real), "s": jnp.zeros_like(param), "x0": param}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: MADGRADState, leaf: Leaf
    ) -> tuple[Tensor, MADGRADState]:
        grad = with_decay(grad, param, self.weight_decay, leaf.decays)
        learning_rate = jnp.where(self.learning_rate == 0, 0, self.learning_rate + self.eps)
        weight = learning_rate * jnp.sqrt(leaf.count.astype(learning_rate.dtype))
        s = state["s"] + weight * grad
        v = state["grad_sum_sq"] + weight * abs2(grad)
        # The inner `where` keeps the derivative finite at zero.
        root = jnp.where(v == 0, 0, jnp.cbrt(jnp.where(v == 0, 1, v)))
        z = state["x0"] - divide(s, root + self.eps)
        return param + (1 - self.momentum) * (z - param), {**state, "grad_sum_sq": v, "s": s}
