"""Rules that scale each layer's step by a norm over that layer."""

from dataclasses import KW_ONLY
from typing import TypedDict

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._base import AbstractRule, Hyper, Leaf, Selector, hyper, option, required_hyper, selector
from ..._math import (
    Moments,
    Scalar,
    Tensor,
    abs2,
    adam_direction,
    average,
    divide,
    heavy_ball,
    norm,
    safe_sqrt,
    with_decay,
    zero_moments,
)


class LARSState(TypedDict):
    trace: Tensor


class LARS(AbstractRule[LARSState]):
    r"""Momentum SGD with each layer's step in proportion to its weights.

    $$u = g + \lambda \theta, \qquad
    m \leftarrow \mu m + \eta \frac{c \|\theta\|}{\|u\| + \epsilon} u, \qquad
    \theta \leftarrow \theta - m$$

    $c$ is `trust_coefficient`, and the fraction is 1 where either norm is zero. Layers
    stacked by `vmap` each have their own norms. `no_decay` is a selector for the
    parameters that are exempt from `weight_decay`, $\lambda$. To exempt some parameters from the
    layer-wise scaling too, give them `SGD` through `Groups`.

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

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()
    trust_coefficient: Hyper = hyper(0.001, at_least=0)
    eps: Hyper = hyper(0.0, at_least=0)
    momentum: Hyper = hyper(0.9, at_least=0, below=1)
    nesterov: bool = option(False)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> LARSState:
        return {"trace": jnp.zeros_like(param)}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: LARSState, leaf: Leaf
    ) -> tuple[Tensor, LARSState]:
        direction = with_decay(grad, param, self.weight_decay, leaf.decays)
        direction = _with_trust_ratio(param, direction, leaf, self.trust_coefficient, self.eps)
        step = self.learning_rate * direction
        step, trace = heavy_ball(state["trace"], step, self.momentum, self.nesterov)
        return param - step, {"trace": trace}


class LAMB(AbstractRule[Moments]):
    r"""AdamW with each layer's step in proportion to its weights.

    $$u = \frac{\hat m}{\sqrt{\hat v + \bar\epsilon} + \epsilon} + \lambda \theta, \qquad
    \theta \leftarrow \theta - \eta \frac{\|\theta\|}{\|u\|} u$$

    The ratio of norms is 1 where either is zero. Layers stacked by `vmap` each have
    their own. `no_decay` is a selector for the parameters that are exempt from `weight_decay`,
    $\lambda$.

    You et al., [Large batch optimization for deep learning: training BERT in 76
    minutes](https://arxiv.org/abs/1904.00962), 2020.

    Example:
        ```python
        opt = eqopt.LAMB(1e-3, weight_decay=0.01).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-6, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()

    traits = ("squares",)
    slot_family = "moments"

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Moments:
        return zero_moments(param)

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Moments, leaf: Leaf
    ) -> tuple[Tensor, Moments]:
        direction, state = adam_direction(
            grad, state, leaf.count, self.b1, self.b2, self.eps, self.eps_root
        )
        direction = with_decay(direction, param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * _with_trust_ratio(param, direction, leaf), state


class NovoGradState(TypedDict):
    mu: Tensor
    nu: Float[Array, "*stack"]


class NovoGrad(AbstractRule[NovoGradState]):
    r"""Momentum on gradients that are normalized by one second moment per layer.

    $$v \leftarrow \beta_2 v + (1 - \beta_2) \|g\|^2, \qquad
    m \leftarrow \beta_1 m + \frac{g}{\sqrt{v + \bar\epsilon} + \epsilon} + \lambda \theta,
    \qquad \theta \leftarrow \theta - \eta m$$

    The first gradient sets $v = \|g\|^2$. Layers stacked by `vmap` each have their own
    $v$. `no_decay` is a selector for the parameters that are exempt from `weight_decay`, $\lambda$.

    Ginsburg et al., [Stochastic gradient methods with layer-wise adaptive moments for
    training of deep networks](https://arxiv.org/abs/1905.11286), 2019.

    Example:
        ```python
        opt = eqopt.NovoGrad(1e-2).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.25, at_least=0, below=1)
    eps: Hyper = hyper(1e-6, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()

    traits = ("squares",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> NovoGradState:
        return {"mu": jnp.zeros_like(param), "nu": jnp.zeros_like(param.real.sum(leaf.axes.layer))}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: NovoGradState, leaf: Leaf
    ) -> tuple[Tensor, NovoGradState]:
        decay = jnp.where(leaf.count == 1, 0, self.b2)
        nu = average(state["nu"], jnp.sum(abs2(grad), leaf.axes.layer), decay)
        root = jnp.expand_dims(safe_sqrt(nu + self.eps_root), leaf.axes.layer)
        direction = with_decay(grad / (root + self.eps), param, self.weight_decay, leaf.decays)
        mu = self.b1 * state["mu"] + direction
        return param - self.learning_rate * mu, {"mu": mu, "nu": nu}

    def slot_axes(self, slot: str, leaf: Leaf) -> tuple[int, ...] | None:
        return leaf.axes.stack if slot == "nu" else None


def _with_trust_ratio(
    param: Tensor,
    direction: Tensor,
    leaf: Leaf,
    coefficient: Scalar | float = 1.0,
    eps: Scalar | float = 0.0,
) -> Array:
    """`direction`, scaled in each layer to `coefficient` times the norm of the weights."""
    param_norm = norm(param, leaf.axes.layer)
    direction_norm = norm(direction, leaf.axes.layer)
    # Normalise first. The ratio of the two norms overflows when the direction is nearly zero.
    scaled = coefficient * param_norm * divide(direction, direction_norm + eps)
    return jnp.where((param_norm == 0) | (direction_norm == 0), direction, scaled)
