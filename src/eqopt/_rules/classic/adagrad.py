"""Adagrad, and the rules that add penalties to its sum of squared gradients."""

from dataclasses import KW_ONLY
from typing import NotRequired, TypedDict

import jax.numpy as jnp
from jaxtyping import Array

from ..._base import AbstractRule, Hyper, Leaf, OptionalHyper, hyper, required_hyper
from ..._math import Magnitudes, Scalar, Tensor, abs2, average, divide, over_root, safe_sqrt, sign


class AdagradState(TypedDict):
    sum_of_squares: Magnitudes
    ema: NotRequired[Tensor]


class Adagrad(AbstractRule[AdagradState]):
    r"""A learning rate for each element, which falls with the sum of its squared gradients.

    $$a \leftarrow a + |g|^2, \qquad
    \theta \leftarrow \theta - \eta \frac{g}{\sqrt{a + \epsilon}}$$

    $a$ starts at `initial_accumulator_value`, and the step is zero where $a$ is zero. With
    `momentum`, the step follows a moving average of $g / \sqrt{a + \epsilon}$. The Adagrad of
    `jax.example_libraries` is `initial_accumulator_value=0, eps=0, momentum=0.9`.

    Duchi, Hazan and Singer, [Adaptive subgradient methods for online learning and
    stochastic optimization](https://jmlr.org/papers/v12/duchi11a.html), 2011.

    Example:
        ```python
        opt = eqopt.Adagrad(0.1).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    initial_accumulator_value: Hyper = hyper(0.1, at_least=0, initial=True)
    eps: Hyper = hyper(1e-7, at_least=0)
    momentum: OptionalHyper = hyper(None, at_least=0, below=1)

    elementwise = True
    traits = ("squares",)
    slot_family = "sum of squares"

    def init_leaf(self, param: Tensor, leaf: Leaf) -> AdagradState:
        state: AdagradState = {
            "sum_of_squares": jnp.full_like(param.real, self.initial_accumulator_value)
        }
        if self.momentum is not None:
            state["ema"] = jnp.zeros_like(param)
        return state

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return self.momentum is None

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: AdagradState, leaf: Leaf
    ) -> tuple[Tensor, AdagradState]:
        state["sum_of_squares"] += abs2(grad)
        direction = over_root(grad, state["sum_of_squares"], self.eps)
        if self.momentum is not None:
            direction = state["ema"] = average(state["ema"], direction, self.momentum)
        return param - self.learning_rate * direction, state


class ProximalAdagrad(AbstractRule[AdagradState]):
    r"""Adagrad with L1 and L2 penalties, applied so that weights become exactly zero.

    $$a \leftarrow a + |g|^2, \qquad r = \frac{\eta}{\sqrt a}, \qquad
    \theta \leftarrow \frac{S(\theta - r g,\; r \lambda_1)}{1 + r \lambda_2}$$

    $S(x, c)$ moves $x$ toward zero by $c$, and stops there. `l1` and `l2` are
    $\lambda_1$ and $\lambda_2$; without them this is `Adagrad(eps=0)`. An element whose
    $a$ is zero stays as it is.

    Duchi and Singer, [Efficient learning using forward-backward
    splitting](https://papers.nips.cc/paper/3793-efficient-learning-using-forward-backward-splitting),
    2009.

    Example:
        ```python
        opt = eqopt.ProximalAdagrad(0.1, l1=1e-3).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    initial_accumulator_value: Hyper = hyper(0.1, at_least=0, initial=True)
    l1: Hyper = hyper(0.0, at_least=0)
    l2: Hyper = hyper(0.0, at_least=0)

    elementwise = True
    traits = ("squares", "solves")
    slot_family = "sum of squares"

    def init_leaf(self, param: Tensor, leaf: Leaf) -> AdagradState:
        return {"sum_of_squares": jnp.full_like(param.real, self.initial_accumulator_value)}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: AdagradState, leaf: Leaf
    ) -> tuple[Tensor, AdagradState]:
        squares = state["sum_of_squares"] + abs2(grad)
        step_size = over_root(self.learning_rate, squares)
        l1, l2 = _penalties(self, leaf)
        param = _proximal(param - step_size * grad, step_size, l1, l2)
        return param, {"sum_of_squares": squares}


class FTRLState(TypedDict):
    sum_of_squares: Magnitudes
    penalty_grad: Tensor


class FTRL(AbstractRule[FTRLState]):
    r"""Follow the regularized leader, for sparse linear models.

    $$a \leftarrow a + |g|^2, \qquad r = \frac{\eta}{\beta + \sqrt a}, \qquad
    z \leftarrow z + g - \left(\frac1r - \frac1{r_\text{old}}\right) \theta, \qquad
    \theta \leftarrow -\frac{S(z, \lambda_1)}{1 / r + \lambda_2}$$

    $S(x, c)$ moves $x$ toward zero by $c$, and stops there. `l1` and `l2` are
    $\lambda_1$ and $\lambda_2$. They are balanced against the sum of all gradients so far, whereas
    those of `ProximalAdagrad` are balanced against each single gradient. TensorFlow's L2 strength
    is half of `l2`.

    The paper starts from zero weights. For non-zero starting weights, $z$ starts at $-\theta / r$,
    which preserves them. TensorFlow starts $z$ at zero, which erases most of each weight.

    McMahan et al., [Ad click prediction: a view from the
    trenches](https://doi.org/10.1145/2487575.2488200), 2013.

    Example:
        ```python
        opt = eqopt.FTRL(0.1, l1=1.0, beta=1.0).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    initial_accumulator_value: Hyper = hyper(0.1, at_least=0, initial=True)
    l1: Hyper = hyper(0.0, at_least=0)
    l2: Hyper = hyper(0.0, at_least=0)
    beta: Hyper = hyper(0.0, at_least=0)

    exact_slots = ("penalty_grad",)
    elementwise = True
    traits = ("squares", "solves")

    def init_leaf(self, param: Tensor, leaf: Leaf) -> FTRLState:
        return {
            "sum_of_squares": jnp.full_like(param.real, self.initial_accumulator_value),
            "penalty_grad": jnp.zeros_like(param),
        }

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: FTRLState, leaf: Leaf
    ) -> tuple[Tensor, FTRLState]:
        # The slot holds -(z + param / step_size), the penalties' subgradient. Unlike z, it
        # stays valid when the learning rate changes, even to zero.
        squares = state["sum_of_squares"] + abs2(grad)
        step_size = divide(self.learning_rate, self.beta + safe_sqrt(squares))
        unpenalized = param - step_size * (grad - state["penalty_grad"])
        l1, l2 = _penalties(self, leaf)
        param = _proximal(unpenalized, step_size, l1, l2)
        l1_grad = jnp.where(param == 0, divide(unpenalized, step_size), l1 * sign(param))
        penalty_grad = jnp.where(step_size == 0, state["penalty_grad"], l1_grad + l2 * param)
        return param, {"sum_of_squares": squares, "penalty_grad": penalty_grad}


def _penalties(rule: ProximalAdagrad | FTRL, leaf: Leaf) -> tuple[Scalar, Scalar]:
    """`l1` and `l2`. Like weight decay, they spare an array that never gets a gradient."""
    if leaf.decays:
        return rule.l1, rule.l2
    return jnp.zeros_like(rule.l1), jnp.zeros_like(rule.l2)


def _proximal(x: Tensor, step_size: Array, l1: Scalar, l2: Scalar) -> Tensor:
    """The w that minimizes `|w - x|² / (2 step_size) + l1 |w| + l2 |w|² / 2`."""
    shrunk = jnp.where(jnp.abs(x) < step_size * l1, 0, x - step_size * l1 * sign(x))
    return shrunk / (1 + step_size * l2)
