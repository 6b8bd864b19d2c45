"""Adam, and the rules that use its two moments unchanged."""

from dataclasses import KW_ONLY
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp

from .._core.annotations import Slots, Tensor
from .._core.hyper import Hyper, hyper
from .._core.leaf import Leaf
from .._core.moments import adam_direction, with_decay, zeros
from .._core.rule import AbstractRule
from .._core.selectors import Selector, selector


class AbstractAdam(AbstractRule):
    """Adam's hyperparameters and slots."""

    learning_rate: Hyper = hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Slots:
        return zeros(param, "mu", real=("nu",))

    def _direction(
        self, grad: Tensor, state: Slots, leaf: Leaf, nesterov: bool = False
    ) -> tuple[Tensor, Slots]:
        return adam_direction(
            grad, state, leaf.count, self.b1, self.b2, self.eps, self.eps_root, nesterov
        )


class Adam(AbstractAdam):
    r"""Momentum, scaled by a running root mean square of the gradient.

    $$m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad
    v \leftarrow \beta_2 v + (1 - \beta_2) |g|^2, \qquad
    \theta \leftarrow \theta - \eta \frac{\hat m}{\sqrt{\hat v + \bar\epsilon} + \epsilon}$$

    A hat divides by $1 - \beta^t$, and $\bar\epsilon$ is `eps_root`.

    Kingma and Ba, [Adam](https://arxiv.org/abs/1412.6980), 2015.

    Example:
        ```python
        opt = eqopt.Adam(1e-3, b2=0.99).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    _: KW_ONLY
    nesterov: bool = eqx.field(static=True, default=False)

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        direction, state = self._direction(grad, state, leaf, self.nesterov)
        return param - self.learning_rate * direction, state


class AdamW(AbstractAdam):
    r"""Adam with weight decay that does not pass through the moments.

    $$\theta \leftarrow \theta - \eta \left(
    \frac{\hat m}{\sqrt{\hat v + \bar\epsilon} + \epsilon} + \lambda \theta \right)$$

    `no_decay` is a selector for the parameters that $\lambda$, `weight_decay`, spares.

    Loshchilov and Hutter, [Decoupled weight decay
    regularization](https://arxiv.org/abs/1711.05101), 2019.

    Example:
        ```python
        opt = eqopt.AdamW(1e-3, weight_decay=0.1, no_decay=eqopt.Role.BIAS).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    _: KW_ONLY
    weight_decay: Hyper = hyper(1e-4, at_least=0)
    no_decay: Selector | None = selector()
    nesterov: bool = eqx.field(static=True, default=False)

    decoupled_decay: ClassVar[bool] = True

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        direction, state = self._direction(grad, state, leaf, self.nesterov)
        direction = with_decay(direction, param, self.weight_decay, leaf)
        return param - self.learning_rate * direction, state


class NAdam(AbstractAdam):
    r"""Adam with Nesterov momentum, the same as `Adam(nesterov=True)`.

    $$\hat m = \frac{\beta_1 m}{1 - \beta_1^{t+1}} + \frac{(1 - \beta_1) g}{1 - \beta_1^t}$$

    $\beta_1$ is constant, as in optax; PyTorch's version warms it up.

    Dozat, [Incorporating Nesterov momentum into
    Adam](https://openreview.net/forum?id=OM0jvwB8jIp57ZJjtNEZ), 2016.

    Example:
        ```python
        opt = eqopt.NAdam(1e-3).init(model)
        ```
    """

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        direction, state = self._direction(grad, state, leaf, nesterov=True)
        return param - self.learning_rate * direction, state


class LazyAdam(AbstractAdam):
    """Adam for embeddings: a row whose gradient is all zero keeps its weights and moments.

    A row is a slice along the first axis of a layer's array. Bias correction counts the
    parameter's updates, not the row's, as in `torch.optim.SparseAdam`. Gradients are
    dense, so it saves no time.

    Example:
        ```python
        opt = eqopt.LazyAdam(1e-3).init(model)
        ```
    """

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        direction, moments = self._direction(grad, state, leaf)
        touched = jnp.any(grad != 0, leaf.axes.layer[1:], keepdims=True)
        state = {slot: jnp.where(touched, moments[slot], state[slot]) for slot in state}
        return jnp.where(touched, param - self.learning_rate * direction, param), state
