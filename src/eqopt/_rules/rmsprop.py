"""Rules that divide the gradient by its running root mean square."""

from dataclasses import KW_ONLY

import equinox as eqx
import jax.numpy as jnp

from .._core.annotations import Slots, Tensor
from .._core.hyper import Hyper, OptionalHyper, hyper
from .._core.leaf import Leaf
from .._core.moments import average, debias, heavy_ball, with_decay, zeros
from .._core.numerics import abs2, safe_sqrt
from .._core.rule import AbstractRule
from .._core.selectors import Selector, selector


class RMSProp(AbstractRule):
    r"""The gradient over a running root mean square of itself.

    $$v \leftarrow \rho v + (1 - \rho) |g|^2, \qquad
    \theta \leftarrow \theta - \eta \frac{g}{\sqrt{v + \epsilon}}$$

    Tieleman and Hinton, [Neural networks for machine learning, lecture
    6](https://www.cs.toronto.edu/~tijmen/csc321/slides/lecture_slides_lec6.pdf), 2012.

    Attributes:
        decay: $\rho$.
        initial_scale: Where $v$ starts.
        eps_in_sqrt: If false, divide by $\sqrt v + \epsilon$, as PyTorch does.
        centered: Take the squared running mean of $g$ from $v$, which leaves a variance.
            `Storage` does not compress either, since their difference can be tiny.
        momentum: Classical momentum on the step, with the rate already in it.
        bias_correction: Divide the averages by $1 - \rho^t$, as Adam does.

    Example:
        ```python
        opt = eqopt.RMSProp(1e-3, momentum=0.9).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = hyper(at_least=0)
    _: KW_ONLY
    decay: Hyper = hyper(0.9, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    initial_scale: Hyper = hyper(0.0, at_least=0, initial=True)
    eps_in_sqrt: bool = eqx.field(static=True, default=True)
    centered: bool = eqx.field(static=True, default=False)
    momentum: OptionalHyper = hyper(None, at_least=0, below=1)
    nesterov: bool = eqx.field(static=True, default=False)
    bias_correction: bool = eqx.field(static=True, default=False)

    def _check_together(self) -> None:
        if self.nesterov and self.momentum is None:
            raise ValueError("RMSProp's nesterov=True needs a momentum.")

    def _is_compressible(self, slot: str) -> bool:
        return slot == "trace" or not self.centered

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Slots:
        state = {"nu": jnp.full_like(param.real, self.initial_scale)}
        if self.centered:
            state |= zeros(param, "mu")
        if self.momentum is not None:
            state |= zeros(param, "trace")
        return state

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        correction = debias(self.decay, leaf.count) if self.bias_correction else 1
        state = state | {"nu": average(state["nu"], abs2(grad), self.decay)}
        square = correction * state["nu"]
        if self.centered:
            state["mu"] = average(state["mu"], grad, self.decay)
            # Rounding can take the variance of a steady gradient below zero.
            square = jnp.maximum(square - abs2(correction * state["mu"]), 0)
        root = safe_sqrt(square + self.eps) if self.eps_in_sqrt else safe_sqrt(square) + self.eps
        step = self.learning_rate * grad / root
        if self.momentum is not None:
            step, state["trace"] = heavy_ball(state["trace"], step, self.momentum, self.nesterov)
        return param - step, state


class Adadelta(AbstractRule):
    r"""RMSProp, with the root mean square of earlier steps in place of a rate.

    $$v \leftarrow \rho v + (1 - \rho) |g|^2, \qquad
    \Delta = \frac{\sqrt{u + \epsilon}}{\sqrt{v + \epsilon}} g, \qquad
    u \leftarrow \rho u + (1 - \rho) |\Delta|^2, \qquad
    \theta \leftarrow \theta - \eta \Delta$$

    The paper has $\eta = 1$. `eps` sets the size of the first steps, so it must be
    positive. `weight_decay` adds $\lambda \theta$ to the gradient, except where the
    selector `no_decay` says.

    Zeiler, [ADADELTA: an adaptive learning rate method](https://arxiv.org/abs/1212.5701),
    2012.

    Example:
        ```python
        opt = eqopt.Adadelta().init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = hyper(1.0, at_least=0)
    _: KW_ONLY
    rho: Hyper = hyper(0.9, at_least=0, below=1)
    eps: Hyper = hyper(1e-6, above=0)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector | None = selector()

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Slots:
        return zeros(param, real=("e_g", "e_x"))

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        grad = with_decay(grad, param, self.weight_decay, leaf)
        e_g = average(state["e_g"], abs2(grad), self.rho)
        delta = jnp.sqrt(state["e_x"] + self.eps) / jnp.sqrt(e_g + self.eps) * grad
        e_x = average(state["e_x"], abs2(delta), self.rho)
        return param - self.learning_rate * delta, {"e_g": e_g, "e_x": e_x}
