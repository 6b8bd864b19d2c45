"""Gradient descent, with or without momentum."""

from dataclasses import KW_ONLY
from typing import NotRequired, TypedDict

import jax.numpy as jnp

from ..._base import AbstractRule, Hyper, Leaf, OptionalHyper, hyper, option, required_hyper
from ..._math import Tensor, heavy_ball


class SGDState(TypedDict):
    trace: NotRequired[Tensor]


class SGD(AbstractRule[SGDState]):
    r"""Stochastic gradient descent.

    $$m \leftarrow \mu m + g, \qquad \theta \leftarrow \theta - \eta m$$

    With `nesterov` the step is $\eta (g + \mu m)$. Without `momentum` it holds no state.

    Sutskever et al., [On the importance of initialization and momentum in deep
    learning](https://proceedings.mlr.press/v28/sutskever13.html), 2013.

    Example:
        ```python
        opt = eqopt.SGD(0.1, momentum=0.9).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    momentum: OptionalHyper = hyper(None, at_least=0, below=1)
    nesterov: bool = option(False)

    elementwise = True

    def __check_init__(self) -> None:
        if self.nesterov and self.momentum is None:
            raise ValueError("SGD's nesterov=True needs a momentum.")

    def init_leaf(self, param: Tensor, leaf: Leaf) -> SGDState:
        return {} if self.momentum is None else {"trace": jnp.zeros_like(param)}

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return self.momentum is None

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: SGDState, leaf: Leaf
    ) -> tuple[Tensor, SGDState]:
        if self.momentum is None:
            return param - self.learning_rate * grad, {}
        direction, trace = heavy_ball(state["trace"], grad, self.momentum, self.nesterov)
        return param - self.learning_rate * direction, {"trace": trace}
