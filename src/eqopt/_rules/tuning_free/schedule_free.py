"""Rules that average their iterates instead of decaying their learning rate."""

import abc
from dataclasses import KW_ONLY
from typing import NotRequired, TypedDict

import jax.numpy as jnp
from jaxtyping import Array

from ..._base import (
    AbstractRule,
    Hyper,
    Leaf,
    OptionalHyper,
    Selector,
    hyper,
    required_hyper,
    selector,
)
from ..._math import (
    Count,
    Magnitudes,
    Scalar,
    Tensor,
    abs2,
    adam_divisor,
    average,
    divide,
    increment,
    with_decay,
)


class ScheduleFreeState(TypedDict):
    z: Tensor
    b1: Scalar
    max_lr: Scalar
    weight_sum: Scalar
    nu: NotRequired[Magnitudes]


class AbstractScheduleFree(AbstractRule[ScheduleFreeState]):
    """The three sequences of a schedule-free method, around any direction.

    The model holds y, and the state holds z. The average x is computed from those two.
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    warmup_steps: OptionalHyper = hyper(None, at_least=0, integer=True)
    b1: Hyper = hyper(0.9, above=0, at_most=1)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()
    weight_lr_power: Hyper = hyper(2.0, at_least=0)

    exact_slots = ("z",)

    @abc.abstractmethod
    def _direction(
        self, grad: Tensor, state: ScheduleFreeState, leaf: Leaf
    ) -> tuple[Tensor, ScheduleFreeState]:
        """The step of z before the learning rate and decay, and the slots that it needs."""

    def init_leaf(self, param: Tensor, leaf: Leaf) -> ScheduleFreeState:
        zero = jnp.zeros_like(self.b1)
        # To compute x, keep the b1 that made y. A schedule or `replace` may change `self.b1`.
        return {"z": param, "b1": self.b1, "max_lr": zero, "weight_sum": zero}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: ScheduleFreeState, leaf: Leaf
    ) -> tuple[Tensor, ScheduleFreeState]:
        learning_rate = self._warmed_up(self.learning_rate, leaf.count)
        max_lr = jnp.maximum(state["max_lr"], learning_rate)
        weight = max_lr**self.weight_lr_power
        weight_sum = state["weight_sum"] + weight

        direction, state = self._direction(grad, state, leaf)
        direction = with_decay(direction, param, self.weight_decay, leaf.decays)
        z = state["z"] - learning_rate * direction
        x = self.eval_leaf(param, state, leaf)
        x += divide(weight, weight_sum) * (z - x)
        y = x + (1 - self.b1) * (z - x)
        return y, {**state, "z": z, "b1": self.b1, "max_lr": max_lr, "weight_sum": weight_sum}

    def eval_leaf(self, param: Tensor, state: ScheduleFreeState, leaf: Leaf) -> Tensor:
        return param + (1 / state["b1"] - 1) * (param - state["z"])

    def _warmed_up(self, learning_rate: Scalar, count: Count) -> Scalar:
        if self.warmup_steps is None:
            return learning_rate
        dtype = learning_rate.dtype
        share = divide(count.astype(dtype), self.warmup_steps.astype(dtype), otherwise=1)
        return learning_rate * jnp.minimum(share, 1)

    def report(self, metrics: dict[str, Array]) -> dict[str, Array]:
        learning_rate = self._warmed_up(self.learning_rate, increment(self.count))
        return metrics | {"learning_rate": learning_rate}


class ScheduleFreeSGD(AbstractScheduleFree):
    r"""SGD that needs no decay of its learning rate, and so no fixed length of training.

    $$z \leftarrow z - \eta_t (g + \lambda y), \qquad
    x \leftarrow x + \frac{w_t}{\sum_{i \le t} w_i} (z - x), \qquad
    y \leftarrow \beta_1 x + (1 - \beta_1) z$$

    $z$ takes plain SGD steps, and $x$ is its running average. The model holds $y$, where gradients
    are taken. **Evaluate and export `opt.eval_params(model)`**, which is $x$.

    Defazio et al., [The road less scheduled](https://arxiv.org/abs/2405.15682), 2024.

    Attributes:
        warmup_steps: Update $t$, counted from 1, has the learning rate
            $\eta_t = \eta \min(1, t / \text{warmup\_steps})$, as in the paper. optax
            steps $z$ with $\eta_{t-1}$ instead.
        weight_lr_power: $w_t$ is the largest learning rate so far, to this power.
        no_decay: A selector for the parameters that are exempt from `weight_decay`, $\lambda$.

    Example:
        ```python
        opt = eqopt.ScheduleFreeSGD(0.5, warmup_steps=100).init(model)
        model, opt = opt.step(grads, model)
        loss = loss_fn(opt.eval_params(model), batch)
        ```
    """

    learning_rate: Hyper = hyper(1.0, at_least=0)

    def _direction(
        self, grad: Tensor, state: ScheduleFreeState, leaf: Leaf
    ) -> tuple[Tensor, ScheduleFreeState]:
        return grad, state


class ScheduleFreeAdamW(AbstractScheduleFree, AbstractRule[ScheduleFreeState]):
    r"""AdamW that needs no decay of its learning rate, and so no fixed length of training.

    $$v \leftarrow \beta_2 v + (1 - \beta_2) |g|^2, \qquad z \leftarrow z - \eta_t \left(
    \frac{g}{\sqrt{\hat v} + \epsilon} + \lambda y \right)$$

    $x$, $y$ and the other arguments are those of `ScheduleFreeSGD`. The model holds $y$:
    **evaluate and export `opt.eval_params(model)`**.

    Defazio et al., [The road less scheduled](https://arxiv.org/abs/2405.15682), 2024.

    Example:
        ```python
        opt = eqopt.ScheduleFreeAdamW(2.5e-3, warmup_steps=100).init(model)
        model, opt = opt.step(grads, model)
        loss = loss_fn(opt.eval_params(model), batch)
        ```
    """

    learning_rate: Hyper = hyper(0.0025, at_least=0)
    _: KW_ONLY
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)

    traits = ("squares",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> ScheduleFreeState:
        return {**super().init_leaf(param, leaf), "nu": jnp.zeros_like(param.real)}

    def _direction(
        self, grad: Tensor, state: ScheduleFreeState, leaf: Leaf
    ) -> tuple[Tensor, ScheduleFreeState]:
        nu = average(state["nu"], abs2(grad), self.b2)
        return grad / adam_divisor(nu, self.b2, leaf.count, self.eps), {**state, "nu": nu}
