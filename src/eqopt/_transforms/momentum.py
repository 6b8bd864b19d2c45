"""Transforms that keep running sums or averages of the gradient."""

from dataclasses import KW_ONLY
from typing import TypedDict

import jax.numpy as jnp

from .._base import AbstractTransform, Hyper, Leaf, hyper, option, required_hyper
from .._math import Moments, Tensor, adam_direction, average, debias, heavy_ball, zero_moments


class EmaState(TypedDict):
    ema: Tensor


class Ema(AbstractTransform[EmaState]):
    r"""Replace the gradient by its exponential moving average.

    $$m \leftarrow \beta m + (1 - \beta) g, \qquad g \leftarrow \frac{m}{1 - \beta^t}$$

    $\beta$ is `decay`. Without `debias` the result is $m$ itself. The stored average,
    `state["ema"]`, is never debiased. This averages gradients, not weights.

    Example:
        ```python
        ema = eqopt.Ema(0.9).init(model)
        smoothed, ema = ema.update(grads)
        ```
    """

    decay: Hyper = required_hyper(at_least=0, below=1)
    debias: bool = option(True)

    elementwise = True

    def init_leaf(self, param: Tensor, leaf: Leaf) -> EmaState:
        return {"ema": jnp.zeros_like(param)}

    def update_leaf(
        self, grad: Tensor, param: Tensor, state: EmaState, leaf: Leaf
    ) -> tuple[Tensor, EmaState]:
        ema = average(state["ema"], grad, self.decay)
        smoothed = debias(self.decay, leaf.count) * ema if self.debias else ema
        return smoothed, {"ema": ema}


class TraceState(TypedDict):
    trace: Tensor


class Trace(AbstractTransform[TraceState]):
    r"""Classical momentum: a decaying sum of gradients, as in `SGD`.

    $$m \leftarrow g + \beta m$$

    $\beta$ is `decay`. The result is $m$, or $g + \beta m$ with `nesterov`.

    Sutskever et al., [On the importance of initialization and momentum in deep
    learning](https://proceedings.mlr.press/v28/sutskever13.html), 2013.

    Example:
        ```python
        opt = eqopt.Chain(eqopt.Trace(0.9), eqopt.ClipByValue(1.0), eqopt.SGD(0.1)).init(model)
        ```
    """

    decay: Hyper = required_hyper(at_least=0, below=1)
    nesterov: bool = option(False)

    elementwise = True

    def init_leaf(self, param: Tensor, leaf: Leaf) -> TraceState:
        return {"trace": jnp.zeros_like(param)}

    def update_leaf(
        self, grad: Tensor, param: Tensor, state: TraceState, leaf: Leaf
    ) -> tuple[Tensor, TraceState]:
        grad, trace = heavy_ball(state["trace"], grad, self.decay, self.nesterov)
        return grad, {"trace": trace}


class ScaleByAdam(AbstractTransform[Moments]):
    r"""Replace the gradient by the direction that `Adam` would step against.

    $$m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad
    v \leftarrow \beta_2 v + (1 - \beta_2) |g|^2, \qquad
    g \leftarrow \frac{\hat m}{\sqrt{\hat v + \bar\epsilon} + \epsilon}$$

    A hat denotes bias correction, which divides by $1 - \beta^t$, and $\bar\epsilon$ is `eps_root`.

    Kingma and Ba, [Adam](https://arxiv.org/abs/1412.6980), 2015.

    Example:
        ```python
        adamw = eqopt.Chain(eqopt.ScaleByAdam(), eqopt.AddDecayedWeights(0.1), eqopt.SGD(1e-3))
        model, opt = adamw.init(model).step(grads, model)
        ```
    """

    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    _: KW_ONLY
    nesterov: bool = option(False)

    elementwise = True
    traits = ("squares",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Moments:
        return zero_moments(param)

    def update_leaf(
        self, grad: Tensor, param: Tensor, state: Moments, leaf: Leaf
    ) -> tuple[Tensor, Moments]:
        return adam_direction(
            grad, state, leaf.count, self.b1, self.b2, self.eps, self.eps_root, self.nesterov
        )
