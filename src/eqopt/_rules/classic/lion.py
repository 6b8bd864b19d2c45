"""Descent along the sign of a momentum."""

from dataclasses import KW_ONLY
from typing import TypedDict

import jax.numpy as jnp

from ..._base import AbstractRule, Hyper, Leaf, Selector, hyper, required_hyper, selector
from ..._math import Tensor, average, sign, with_decay


class LionState(TypedDict):
    mu: Tensor


class Lion(AbstractRule[LionState]):
    r"""The sign of a momentum, with half of Adam's state.

    $$\theta \leftarrow \theta - \eta \left(
    \operatorname{sign}(\beta_1 m + (1 - \beta_1) g) + \lambda \theta \right), \qquad
    m \leftarrow \beta_2 m + (1 - \beta_2) g$$

    The paper suggests a learning rate 3 to 10 times smaller than AdamW's, and a `weight_decay`,
    $\lambda$, larger by the same factor. `no_decay` is a selector for the parameters that are
    exempt from weight decay.

    Chen et al., [Symbolic discovery of optimization
    algorithms](https://arxiv.org/abs/2302.06675), 2023.

    Example:
        ```python
        opt = eqopt.Lion(1e-4, weight_decay=0.5).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.99, at_least=0, below=1)
    weight_decay: Hyper = hyper(1e-3, at_least=0)
    no_decay: Selector = selector()

    decoupled_decay = True
    elementwise = True
    slot_family = "moments"

    def init_leaf(self, param: Tensor, leaf: Leaf) -> LionState:
        return {"mu": jnp.zeros_like(param)}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: LionState, leaf: Leaf
    ) -> tuple[Tensor, LionState]:
        direction = sign(average(state["mu"], grad, self.b1))
        direction = with_decay(direction, param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * direction, {"mu": average(state["mu"], grad, self.b2)}
