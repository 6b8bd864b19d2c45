"""Rules that step by a sign, whatever the size of the gradient."""

from dataclasses import KW_ONLY
from typing import TypedDict

import jax.numpy as jnp

from ..._base import AbstractRule, Hyper, Leaf, Selector, hyper, required_hyper, selector
from ..._math import Magnitudes, Tensor, average, divide, real_product, sign, with_decay


class LionState(TypedDict):
    mu: Tensor


class Lion(AbstractRule[LionState]):
    r"""The sign of a momentum, with half of Adam's state.

    $$\theta \leftarrow \theta - \eta \left(
    \operatorname{sign}(\beta_1 m + (1 - \beta_1) g) + \lambda \theta \right), \qquad
    m \leftarrow \beta_2 m + (1 - \beta_2) g$$

    The paper suggests a learning rate 3 to 10 times smaller than AdamW's, and a `weight_decay`,
    $\lambda$, larger by the same factor. `no_decay` is a selector for the parameters that are
    exempt from weight decay.

    Chen et al., [Symbolic discovery of optimization
    algorithms](https://arxiv.org/abs/2302.06675), 2023.

    Example:
        ```python
        opt = eqopt.Lion(1e-4, weight_decay=0.5).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.99, at_least=0, below=1)
    weight_decay: Hyper = hyper(1e-3, at_least=0)
    no_decay: Selector = selector()

    decoupled_decay = True
    elementwise = True
    slot_family = "moments"

    def init_leaf(self, param: Tensor, leaf: Leaf) -> LionState:
        return {"mu": jnp.zeros_like(param)}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: LionState, leaf: Leaf
    ) -> tuple[Tensor, LionState]:
        direction = sign(average(state["mu"], grad, self.b1))
        direction = with_decay(direction, param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * direction, {"mu": average(state["mu"], grad, self.b2)}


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

    # Neighbors differ by many orders of magnitude.
    exact_slots = ("step_scale",)
    elementwise = True

    def init_leaf(self, param: Tensor, leaf: Leaf) -> RpropState:
        return {"step_scale": jnp.ones_like(param.real), "prev_sign": jnp.zeros_like(param)}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: RpropState, leaf: Leaf
    ) -> tuple[Tensor, RpropState]:
        rate, old = self.learning_rate, state["step_scale"]
        agreement = real_product(sign(grad), state["prev_sign"])
        factor = jnp.where(
            agreement > 0, self.eta_plus, jnp.where(agreement < 0, self.eta_minus, 1)
        )
        floor = jnp.minimum(old, divide(self.min_step_size, rate))
        scale = jnp.clip(factor * old, floor, divide(self.max_step_size, rate))
        # At rate zero nothing moves, so signs that agree say nothing about the step size.
        scale = jnp.where(rate == 0, old, scale)
        direction = jnp.where(agreement < 0, 0, sign(grad))
        return param - rate * scale * direction, {"step_scale": scale, "prev_sign": direction}
