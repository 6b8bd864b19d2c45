"""Resilient backpropagation, which adapts a step size for each element from signs alone."""

from dataclasses import KW_ONLY
from typing import TypedDict

import jax.numpy as jnp

from ..._base import AbstractRule, Hyper, Leaf, hyper, required_hyper
from ..._math import Magnitudes, Tensor, divide, real_product, sign


class RpropState(TypedDict):
    step_scale: Magnitudes
    prev_sign: Tensor


class Rprop(AbstractRule[RpropState]):
    r"""A step size for each element, which grows while its gradient keeps its sign.

    $$s \leftarrow \begin{cases}
    \eta^+ s & g \, g_\text{old} > 0 \\ \eta^- s & g \, g_\text{old} < 0 \end{cases}
    \qquad \theta \leftarrow \theta - \eta s \operatorname{sign}(g)$$

    An element whose sign has just flipped does not move for one update, as in PyTorch. (optax
    applies each step one update late.) It is meant for full-batch gradients.

    $s$ starts at 1 and multiplies the learning rate, so that a schedule or `replace` scales
    every step. The step $\eta s$ never exceeds `max_step_size`, and `eta_minus` never
    takes it below `min_step_size`, though a falling learning rate can.

    Riedmiller and Braun, [A direct adaptive method for faster backpropagation learning:
    the RPROP algorithm](https://doi.org/10.1109/ICNN.1993.298623), 1993.

    Example:
        ```python
        opt = eqopt.Rprop(1e-2).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    eta_minus: Hyper = hyper(0.5, above=0, at_most=1)
    eta_plus: Hyper = hyper(1.2, at_least=1)
    min_step_size: Hyper = hyper(1e-6, at_least=0, at_most="max_step_size")
    max_step_size: Hyper = hyper(50.0, above=0)

    # Neighbouring step sizes differ by too many orders of magnitude to be compressed together.
    exact_slots = ("step_scale",)
    elementwise = True

    def init_leaf(self, param: Tensor, leaf: Leaf) -> RpropState:
        return {"step_scale": jnp.ones_like(param.real), "prev_sign": jnp.zeros_like(param)}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: RpropState, leaf: Leaf
    ) -> tuple[Tensor, RpropState]:
        learning_rate, old = self.learning_rate, state["step_scale"]
        agreement = real_product(sign(grad), state["prev_sign"])
        factor = jnp.where(
            agreement > 0, self.eta_plus, jnp.where(agreement < 0, self.eta_minus, 1)
        )
        floor = jnp.minimum(old, divide(self.min_step_size, learning_rate))
        scale = jnp.clip(factor * old, floor, divide(self.max_step_size, learning_rate))
        # At a learning rate of zero nothing moves, so the signs say nothing about the step size.
        scale = jnp.where(learning_rate == 0, old, scale)
        direction = jnp.where(agreement < 0, 0, sign(grad))
        step = learning_rate * scale * direction
        return param - step, {"step_scale": scale, "prev_sign": direction}
