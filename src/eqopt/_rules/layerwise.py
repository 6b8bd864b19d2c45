"""Rules that scale each layer's step by a norm over that layer."""

from dataclasses import KW_ONLY
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._core.annotations import Scalar, Slots, Tensor
from .._core.hyper import Hyper, hyper
from .._core.leaf import Leaf
from .._core.moments import average, heavy_ball, with_decay, zeros
from .._core.numerics import abs2, divide, norm, safe_sqrt
from .._core.rule import AbstractRule
from .._core.selectors import Selector, selector
from .adam import AbstractAdam


class LARS(AbstractRule):
    r"""Momentum SGD with each layer's step in proportion to its weights.

    $$u = g + \lambda \theta, \qquad
    m \leftarrow \mu m + \eta \frac{c \|\theta\|}{\|u\| + \epsilon} u, \qquad
    \theta \leftarrow \theta - m$$

    $c$ is `trust_coefficient`, and the fraction is 1 where either norm is zero. Layers
    stacked by `vmap` each have their own norms. `no_decay` is a selector for the
    parameters that $\lambda$, `weight_decay`, spares. To spare some the fraction too,
    give them `SGD` through `Groups`.

    You, Gitman and Ginsburg, [Large batch training of convolutional
    networks](https://arxiv.org/abs/1708.03888), 2017.

    Example:
        ```python
        opt = eqopt.Groups(
            biases=(eqopt.Role.BIAS, eqopt.SGD(0.1, momentum=0.9)),
            rest=eqopt.LARS(1.0, weight_decay=1e-4),
        ).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = hyper(at_least=0)
    _: KW_ONLY
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector | None = selector()
    trust_coefficient: Hyper = hyper(0.001, at_least=0)
    eps: Hyper = hyper(0.0, at_least=0)
    momentum: Hyper = hyper(0.9, at_least=0, below=1)
    nesterov: bool = eqx.field(static=True, default=False)

    _has_usual_slots: ClassVar[bool] = False

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Slots:
        return zeros(param, "trace")

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        direction = with_decay(grad, param, self.weight_decay, leaf)
        trust = _trust_ratio(param, direction, leaf, self.trust_coefficient, self.eps)
        step = self.learning_rate * trust * direction
        step, trace = heavy_ball(state["trace"], step, self.momentum, self.nesterov)
        return param - step, {"trace": trace}


class LAMB(AbstractAdam):
    r"""AdamW with each layer's step in proportion to its weights.

    $$u = \frac{\hat m}{\sqrt{\hat v + \bar\epsilon} + \epsilon} + \lambda \theta, \qquad
    \theta \leftarrow \theta - \eta \frac{\|\theta\|}{\|u\|} u$$

    The ratio of norms is 1 where either is zero. Layers stacked by `vmap` each have
    their own. `no_decay` is a selector for the parameters that $\lambda$,
    `weight_decay`, spares.

    You et al., [Large batch optimization for deep learning: training BERT in 76
    minutes](https://arxiv.org/abs/1904.00962), 2020.

    Example:
        ```python
        opt = eqopt.LAMB(1e-3, weight_decay=0.01).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    _: KW_ONLY
    eps: Hyper = hyper(1e-6, at_least=0)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector | None = selector()

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        direction, state = self._direction(grad, state, leaf)
        direction = with_decay(direction, param, self.weight_decay, leaf)
        trust = _trust_ratio(param, direction, leaf)
        return param - self.learning_rate * trust * direction, state


class NovoGrad(AbstractRule):
    r"""Momentum on gradients that are normalized by one second moment per layer.

    $$v \leftarrow \beta_2 v + (1 - \beta_2) \|g\|^2, \qquad
    m \leftarrow \beta_1 m + \frac{g}{\sqrt{v + \bar\epsilon} + \epsilon} + \lambda \theta,
    \qquad \theta \leftarrow \theta - \eta m$$

    The first gradient sets $v = \|g\|^2$. Layers stacked by `vmap` each have their own
    $v$. `no_decay` is a selector for the parameters that $\lambda$, `weight_decay`,
    spares.

    Ginsburg et al., [Stochastic gradient methods with layer-wise adaptive moments for
    training of deep networks](https://arxiv.org/abs/1905.11286), 2019.

    Example:
        ```python
        opt = eqopt.NovoGrad(1e-2).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.25, at_least=0, below=1)
    eps: Hyper = hyper(1e-6, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector | None = selector()

    _has_usual_slots: ClassVar[bool] = False

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Slots:
        return zeros(param, "mu") | zeros(jnp.sum(param, leaf.axes.layer), real=("nu",))

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        decay = jnp.where(leaf.count == 1, 0, self.b2)
        nu = average(state["nu"], jnp.sum(abs2(grad), leaf.axes.layer), decay)
        root = jnp.expand_dims(safe_sqrt(nu + self.eps_root), leaf.axes.layer)
        direction = with_decay(grad / (root + self.eps), param, self.weight_decay, leaf)
        mu = self.b1 * state["mu"] + direction
        return param - self.learning_rate * mu, {"mu": mu, "nu": nu}

    def _slot_axes(self, slot: str, name: str) -> tuple[int, ...] | None:
        return self._layout.trainable[name].axes.stack if slot == "nu" else None


def _trust_ratio(
    param: Tensor,
    direction: Tensor,
    leaf: Leaf,
    coefficient: Scalar | float = 1.0,
    eps: Scalar | float = 0.0,
) -> Array:
    size, length = norm(param, leaf.axes.layer), norm(direction, leaf.axes.layer)
    ratio = divide(coefficient * size, length + eps)
    return jnp.where((size == 0) | (length == 0), 1, ratio)
