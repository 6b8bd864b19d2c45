"""Momentum over an estimate of the Hessian's diagonal."""

from dataclasses import KW_ONLY
from typing import Self

import jax
import jax.numpy as jnp

from ..._base import (
    AbstractTreeRule,
    Context,
    Hyper,
    Leaf,
    OptionalHyper,
    Selector,
    hyper,
    required_hyper,
    selector,
)
from ..._math import (
    Moments,
    Named,
    Tensor,
    average,
    clip,
    debias,
    real_product,
    run_if,
    sign,
    with_decay,
    zero_moments,
)


class Sophia(AbstractTreeRule[Moments]):
    r"""Momentum divided by curvature, and clipped where that is small or negative.

    $$m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad \theta \leftarrow \theta - \eta \left(
    \operatorname{clip}\left( \frac{\hat m}{\max(\gamma h, \epsilon)}, c \right)
    + \lambda \theta \right)$$

    On the first update, and every `update_interval` from there, it draws random signs $u$
    and takes one product with the Hessian $H$ of the loss, so it needs `descend`:

    $$h \leftarrow \beta_2 h + (1 - \beta_2) \, u \odot H u$$

    This is Sophia-H as optax has it. The paper draws $u$ from a Gaussian, does not debias
    $m$, and uses a new $h$ at once instead of from the next step. `state["nu"]` is $h$, and
    `Storage(seed=)` seeds $u$.

    Liu et al., [Sophia: a scalable stochastic second-order optimizer for language model
    pre-training](https://arxiv.org/abs/2305.14342), 2023.

    Attributes:
        no_decay: A selector for the parameters that are exempt from `weight_decay`, $\lambda$.
        clip_threshold: $c$. `None` does not clip, so the first step is $\eta g / \epsilon$.

    Example:
        ```python
        opt = eqopt.Sophia(3e-4).init(model)
        model, opt, loss = opt.descend(loss_fn, model, batch)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.965, at_least=0, below=1)
    b2: Hyper = hyper(0.99, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, above=0)
    weight_decay: Hyper = hyper(1e-4, at_least=0)
    no_decay: Selector = selector()
    gamma: Hyper = hyper(0.01, at_least=0)
    clip_threshold: OptionalHyper = hyper(1.0, above=0, optional=True)
    update_interval: Hyper = hyper(10, at_least=1, integer=True)

    needs = ("hvp",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Moments:
        return zero_moments(param)

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self]:
        def measured(rule: Self) -> Self:
            signs = {
                name: sign(jax.random.normal(ctx.leaf(rule, name).key, x.shape, x.dtype))
                for name, x in params.items()
            }
            _, rule = ctx.map(rule, Sophia._measure, signs, ctx.hvp(signs))
            return rule

        moved, rule = ctx.map(self, Sophia._step, grads, params)
        return moved, run_if(self.count % self.update_interval == 0, measured, rule)

    def _step(
        self, grad: Tensor, param: Tensor, state: Moments, leaf: Leaf
    ) -> tuple[Tensor, Moments]:
        mu = average(state["mu"], grad, self.b1)
        mu_hat = debias(self.b1, leaf.count) * mu
        direction = mu_hat / jnp.maximum(self.gamma * state["nu"], self.eps)
        if self.clip_threshold is not None:
            direction = clip(direction, self.clip_threshold)
        direction = with_decay(direction, param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * direction, {**state, "mu": mu}

    def _measure(
        self, signs: Tensor, product: Tensor, state: Moments, leaf: Leaf
    ) -> tuple[Tensor, Moments]:
        return signs, {**state, "nu": average(state["nu"], real_product(signs, product), self.b2)}
