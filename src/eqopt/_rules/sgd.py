"""Gradient descent, with or without momentum."""

from dataclasses import KW_ONLY

import equinox as eqx

from .._core.annotations import Slots, Tensor
from .._core.hyper import Hyper, OptionalHyper, hyper
from .._core.leaf import Leaf
from .._core.moments import heavy_ball, zeros
from .._core.rule import AbstractRule


class SGD(AbstractRule):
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

    learning_rate: Hyper = hyper(at_least=0)
    _: KW_ONLY
    momentum: OptionalHyper = hyper(None, at_least=0, below=1)
    nesterov: bool = eqx.field(static=True, default=False)

    def _check_together(self) -> None:
        if self.nesterov and self.momentum is None:
            raise ValueError("SGD's nesterov=True needs a momentum.")

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Slots:
        return {} if self.momentum is None else zeros(param, "trace")

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        if self.momentum is None:
            return param - self.learning_rate * grad, {}
        direction, trace = heavy_ball(state["trace"], grad, self.momentum, self.nesterov)
        return param - self.learning_rate * direction, {"trace": trace}
