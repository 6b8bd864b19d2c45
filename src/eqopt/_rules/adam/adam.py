"""Adam, and the rules that use its two moments unchanged."""

from dataclasses import KW_ONLY

import jax.numpy as jnp

from ..._base import AbstractRule, Hyper, Leaf, Selector, hyper, option, required_hyper, selector
from ..._math import Moments, Tensor, adam_direction, select, with_decay, zero_moments


class Adam(AbstractRule[Moments]):
    r"""Momentum, scaled by a running root mean square of the gradient.

    $$m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad
    v \leftarrow \beta_2 v + (1 - \beta_2) |g|^2, \qquad
    \theta \leftarrow \theta - \eta \frac{\hat m}{\sqrt{\hat v + \bar\epsilon} + \epsilon}$$

    A hat denotes bias correction, which divides by $1 - \beta^t$, and $\bar\epsilon$ is `eps_root`.

    Kingma and Ba, [Adam](https://arxiv.org/abs/1412.6980), 2015.

    Example:
        ```python
        opt = eqopt.Adam(1e-3, b2=0.99).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    nesterov: bool = option(False)

    elementwise = True
    traits = ("squares",)
    slot_family = "moments"

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Moments:
        return zero_moments(param)

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Moments, leaf: Leaf
    ) -> tuple[Tensor, Moments]:
        direction, state = adam_direction(
            grad, state, leaf.count, self.b1, self.b2, self.eps, self.eps_root, self.nesterov
        )
        return param - self.learning_rate * direction, state


class AdamW(AbstractRule[Moments]):
    r"""Adam with weight decay that does not pass through the moments.

    $$\theta \leftarrow \theta - \eta \left(
    \frac{\hat m}{\sqrt{\hat v + \bar\epsilon} + \epsilon} + \lambda \theta \right)$$

    `no_decay` is a selector for the parameters that are exempt from `weight_decay`, $\lambda$.

    Loshchilov and Hutter, [Decoupled weight decay
    regularization](https://arxiv.org/abs/1711.05101), 2019.

    Example:
        ```python
        opt = eqopt.AdamW(1e-3, weight_decay=0.1, no_decay=eqopt.Role.BIAS).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    weight_decay: Hyper = hyper(1e-4, at_least=0)
    no_decay: Selector = selector()
    nesterov: bool = option(False)

    decoupled_decay = True
    elementwise = True
    traits = ("squares",)
    slot_family = "moments"

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Moments:
        return zero_moments(param)

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Moments, leaf: Leaf
    ) -> tuple[Tensor, Moments]:
        direction, state = adam_direction(
            grad, state, leaf.count, self.b1, self.b2, self.eps, self.eps_root, self.nesterov
        )
        direction = with_decay(direction, param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * direction, state


class NAdam(AbstractRule[Moments]):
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

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)

    elementwise = True
    traits = ("squares",)
    slot_family = "moments"

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Moments:
        return zero_moments(param)

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Moments, leaf: Leaf
    ) -> tuple[Tensor, Moments]:
        direction, state = adam_direction(
            grad, state, leaf.count, self.b1, self.b2, self.eps, self.eps_root, nesterov=True
        )
        return param - self.learning_rate * direction, state


class LazyAdam(AbstractRule[Moments]):
    """Adam for embeddings: a row whose gradient is all zero keeps its weights and moments.

    A row is a slice along the first axis of a layer's array. Bias correction counts the
    parameter's updates, not the row's, as in `torch.optim.SparseAdam`. Under jit,
    `descend` computes and updates only the rows that the loss looks up.

    Example:
        ```python
        opt = eqopt.LazyAdam(1e-3).init(model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)

    traits = ("squares",)
    slot_family = "moments"

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Moments:
        return zero_moments(param)

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return True

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Moments, leaf: Leaf
    ) -> tuple[Tensor, Moments]:
        direction, moments = adam_direction(
            grad, state, leaf.count, self.b1, self.b2, self.eps, self.eps_root
        )
        touched = jnp.any(grad != 0, leaf.axes.layer[1:], keepdims=True)
        state = select(touched, moments, state)
        return jnp.where(touched, param - self.learning_rate * direction, param), state
