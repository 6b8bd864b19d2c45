"""Variants of Adam that add a second kind of momentum."""

from dataclasses import KW_ONLY
from typing import TypedDict

import jax.numpy as jnp

from ..._base import (
    AbstractRule,
    Hyper,
    Leaf,
    OptionalHyper,
    Selector,
    hyper,
    required_hyper,
    selector,
)
from ..._math import Magnitudes, Tensor, abs2, adam_divisor, average, debias, with_decay


class AdanState(TypedDict):
    m: Tensor
    v: Tensor
    n: Magnitudes
    g: Tensor


class Adan(AbstractRule[AdanState]):
    r"""Adaptive Nesterov momentum, from the differences $d$ between successive gradients.

    $$m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad
    v \leftarrow \beta_2 v + (1 - \beta_2) d, \qquad
    n \leftarrow \beta_3 n + (1 - \beta_3) |g + c d|^2$$

    $$\theta \leftarrow \theta - \eta \left(
    \frac{\hat m + c \hat v}{\sqrt{\hat n + \bar\epsilon} + \epsilon} + \lambda \theta \right)$$

    Xie et al., [Adan: adaptive Nesterov momentum algorithm for faster optimizing deep
    models](https://arxiv.org/abs/2208.06677), 2022.

    Attributes:
        difference_weight: $c$. `None` means $1 - \beta_2$, which reproduces optax. The
            paper writes each $\beta$ for one minus the decay, so its $c$ equals `b2` here. You can
            pass `difference_weight=0.92, eps_root=0` for the method as published.
        no_decay: A selector for the parameters that are exempt from `weight_decay`, $\lambda$.

    Example:
        ```python
        opt = eqopt.Adan(1e-3, difference_weight=0.92, weight_decay=0.02).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.98, at_least=0, below=1)
    b2: Hyper = hyper(0.92, at_least=0, below=1)
    b3: Hyper = hyper(0.99, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(1e-8, at_least=0)
    difference_weight: OptionalHyper = hyper(None, at_least=0)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()

    decoupled_decay = True
    elementwise = True
    traits = ("squares",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> AdanState:
        zero = jnp.zeros_like(param)
        return {"m": zero, "v": zero, "n": zero.real, "g": zero}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: AdanState, leaf: Leaf
    ) -> tuple[Tensor, AdanState]:
        weight = 1 - self.b2 if self.difference_weight is None else self.difference_weight
        difference = jnp.where(leaf.count == 1, 0, grad - state["g"])
        m = average(state["m"], grad, self.b1)
        v = average(state["v"], difference, self.b2)
        n = average(state["n"], abs2(grad + weight * difference), self.b3)
        momentum = debias(self.b1, leaf.count) * m + weight * debias(self.b2, leaf.count) * v
        divisor = adam_divisor(n, self.b3, leaf.count, self.eps, self.eps_root)
        direction = with_decay(momentum / divisor, param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * direction, {"m": m, "v": v, "n": n, "g": grad}


class AdEMAMixState(TypedDict):
    m1: Tensor
    m2: Tensor
    nu: Magnitudes


class AdEMAMix(AbstractRule[AdEMAMixState]):
    r"""AdamW with a second, much slower average of the gradient.

    $$m_2 \leftarrow \beta_3 m_2 + (1 - \beta_3) g, \qquad
    \theta \leftarrow \theta - \eta \left(
    \frac{\hat m_1 + \alpha m_2}{\sqrt{\hat v + \bar\epsilon} + \epsilon}
    + \lambda \theta \right)$$

    $m_1$ and $v$ are Adam's moments. The paper warms up `alpha` and `b3` over the run;
    both take schedules. `no_decay` is a selector for the parameters that are exempt from
    `weight_decay`, $\lambda$.

    Pagliardini, Ablin and Grangier, [The AdEMAMix optimizer: better, faster,
    older](https://arxiv.org/abs/2409.03137), 2024.

    Example:
        ```python
        opt = eqopt.AdEMAMix(1e-3, alpha=8.0, weight_decay=0.1).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    b3: Hyper = hyper(0.9999, at_least=0, below=1)
    alpha: Hyper = hyper(5.0, at_least=0)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()

    decoupled_decay = True
    elementwise = True
    traits = ("squares",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> AdEMAMixState:
        zero = jnp.zeros_like(param)
        return {"m1": zero, "m2": zero, "nu": zero.real}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: AdEMAMixState, leaf: Leaf
    ) -> tuple[Tensor, AdEMAMixState]:
        m1 = average(state["m1"], grad, self.b1)
        m2 = average(state["m2"], grad, self.b3)
        nu = average(state["nu"], abs2(grad), self.b2)
        momentum = debias(self.b1, leaf.count) * m1 + self.alpha * m2
        divisor = adam_divisor(nu, self.b2, leaf.count, self.eps, self.eps_root)
        direction = with_decay(momentum / divisor, param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * direction, {"m1": m1, "m2": m2, "nu": nu}
