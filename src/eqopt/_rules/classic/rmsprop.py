"""Rules that divide the gradient by its running root mean square."""

from dataclasses import KW_ONLY
from typing import NotRequired, TypedDict

import jax.numpy as jnp

from ..._base import (
    AbstractRule,
    Hyper,
    Leaf,
    OptionalHyper,
    Selector,
    hyper,
    option,
    required_hyper,
    selector,
)
from ..._math import Magnitudes, Tensor, abs2, average, debias, heavy_ball, safe_sqrt, with_decay


class RMSPropState(TypedDict):
    nu: Magnitudes
    mu: NotRequired[Tensor]
    trace: NotRequired[Tensor]


class RMSProp(AbstractRule[RMSPropState]):
    r"""The gradient, divided by its running root mean square.

    $$v \leftarrow \rho v + (1 - \rho) |g|^2, \qquad
    \theta \leftarrow \theta - \eta \frac{g}{\sqrt{v + \epsilon}}$$

    Tieleman and Hinton, [Neural networks for machine learning, lecture
    6](https://www.cs.toronto.edu/~tijmen/csc321/slides/lecture_slides_lec6.pdf), 2012.

    Attributes:
        decay: $\rho$.
        initial_scale: Where $v$ starts.
        eps_in_sqrt: If false, divide by $\sqrt v + \epsilon$, as PyTorch does.
        centered: Subtract the squared running mean of $g$ from $v$, which gives a variance.
            `Storage` then compresses neither average, since their difference can be tiny.
        momentum: Classical momentum, applied after the step has been multiplied by the learning
            rate, as in optax. PyTorch applies the learning rate afterwards, so the two differ while
            it changes.
        bias_correction: Divide the averages by $1 - \rho^t$, as Adam does.

    Example:
        ```python
        opt = eqopt.RMSProp(1e-3, momentum=0.9).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    decay: Hyper = hyper(0.9, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    initial_scale: Hyper = hyper(0.0, at_least=0, initial=True)
    eps_in_sqrt: bool = option(True)
    centered: bool = option(False)
    momentum: OptionalHyper = hyper(None, at_least=0, below=1)
    nesterov: bool = option(False)
    bias_correction: bool = option(False)

    elementwise = True
    traits = ("squares",)
    slot_family = "moments"

    def __check_init__(self) -> None:
        if self.nesterov and self.momentum is None:
            raise ValueError("RMSProp's nesterov=True needs a momentum.")

    @property
    def exact_slots(self) -> tuple[str, ...]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return ("mu", "nu") if self.centered else ()

    def init_leaf(self, param: Tensor, leaf: Leaf) -> RMSPropState:
        state: RMSPropState = {"nu": jnp.full_like(param.real, self.initial_scale)}
        if self.centered:
            state["mu"] = jnp.zeros_like(param)
        if self.momentum is not None:
            state["trace"] = jnp.zeros_like(param)
        return state

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: RMSPropState, leaf: Leaf
    ) -> tuple[Tensor, RMSPropState]:
        correction = debias(self.decay, leaf.count) if self.bias_correction else 1
        state["nu"] = average(state["nu"], abs2(grad), self.decay)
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


class AdadeltaState(TypedDict):
    e_g: Magnitudes
    e_x: Magnitudes


class Adadelta(AbstractRule[AdadeltaState]):
    r"""RMSProp, with the root mean square of earlier steps in place of a learning rate.

    $$v \leftarrow \rho v + (1 - \rho) |g|^2, \qquad
    \Delta = \frac{\sqrt{u + \epsilon}}{\sqrt{v + \epsilon}} g, \qquad
    u \leftarrow \rho u + (1 - \rho) |\Delta|^2, \qquad
    \theta \leftarrow \theta - \eta \Delta$$

    The paper has $\eta = 1$. `eps` sets the size of the first steps, so it must be
    positive. `weight_decay` adds $\lambda \theta$ to the gradient, except for the parameters that
    the selector `no_decay` picks.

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
    no_decay: Selector = selector()

    elementwise = True
    traits = ("squares",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> AdadeltaState:
        return {"e_g": jnp.zeros_like(param.real), "e_x": jnp.zeros_like(param.real)}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: AdadeltaState, leaf: Leaf
    ) -> tuple[Tensor, AdadeltaState]:
        grad = with_decay(grad, param, self.weight_decay, leaf.decays)
        e_g = average(state["e_g"], abs2(grad), self.rho)
        delta = jnp.sqrt(state["e_x"] + self.eps) / jnp.sqrt(e_g + self.eps) * grad
        e_x = average(state["e_x"], abs2(delta), self.rho)
        return param - self.learning_rate * delta, {"e_g": e_g, "e_x": e_x}
