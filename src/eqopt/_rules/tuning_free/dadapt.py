"""D-Adaptation, which estimates one learning rate from all of its parameters."""

from dataclasses import KW_ONLY
from typing import Self, TypedDict

import jax.numpy as jnp

from ..._base import (
    AbstractTreeRule,
    Context,
    Hyper,
    Leaf,
    Selector,
    hyper,
    selector,
    tracked,
)
from ..._math import (
    Count,
    Magnitudes,
    Named,
    Scalar,
    Tensor,
    abs2,
    average,
    debias,
    divide,
    real_product,
    safe_sqrt,
    squarable,
    total,
    widest_real_dtype,
    with_decay,
)


class DAdaptState(TypedDict):
    exp_avg: Tensor
    exp_avg_sq: Magnitudes
    grad_sum: Tensor
    # This parameter's term of r. If the parameter is frozen, the term is dropped with its s.
    numerator: Scalar


class DAdaptAdamW(AbstractTreeRule[DAdaptState]):
    r"""AdamW that finds its own learning rate $d$, a lower bound on the distance to a solution.

    With $\gamma = \eta d \sqrt{1 - \beta_2^t} / (1 - \beta_1^t)$ and $b = \sqrt{\beta_2}$,
    $m$ is Adam's first moment of $\gamma g$, and $v$ its second moment of $g$.

    $$r \leftarrow b r + \gamma \left\langle g,
    \frac{s}{\sqrt{v_{t-1}} + \epsilon} \right\rangle, \qquad
    s \leftarrow b s + (1 - b) \gamma g, \qquad
    d \leftarrow \max\left( d, \frac{r}{\|s\|_1} \right)$$

    $$\theta \leftarrow \theta - \frac{m}{\sqrt v + \epsilon} - \gamma \lambda \theta$$

    Leave `learning_rate` at 1, or give it a schedule that peaks there. `metrics()` reports
    $d$ as `estim_lr`. While $s$ is zero, $d$ is unchanged, whereas in optax it becomes NaN.
    `Prodigy` is its successor, and raises $d$ sooner.

    Defazio and Mishchenko, [Learning-rate-free learning by
    D-Adaptation](https://arxiv.org/abs/2301.07733), 2023.

    Attributes:
        estim_lr0: Where $d$ starts.
        no_decay: A selector for the parameters that are exempt from `weight_decay`, $\lambda$.

    Example:
        ```python
        opt = eqopt.DAdaptAdamW().init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = hyper(1.0, at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, above=0)
    estim_lr0: Hyper = hyper(1e-6, above=0, initial=True)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()

    estim_lr: Scalar = tracked(None)

    traits = ("solves",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> DAdaptState:
        zero = jnp.zeros_like(param)
        r = jnp.zeros((), param.real.dtype)
        return {"exp_avg": zero, "exp_avg_sq": zero.real, "grad_sum": zero, "numerator": r}

    def start(self, params: Named, ctx: Context) -> Self:
        dtype = widest_real_dtype(x.dtype for x in params.values())
        return self.evolve(estim_lr=self.estim_lr0.astype(dtype))

    def can_carry_rows(self, leaf: Leaf) -> bool:
        return False  # the numerator is a sum over all rows

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self]:
        params, rule = ctx.map(self, DAdaptAdamW._step, grads, params)
        numerator = total(ctx.slot(rule, "numerator").values())
        length = total(jnp.abs(s).sum() for s in ctx.slot(rule, "grad_sum").values())
        return params, rule.evolve(estim_lr=jnp.maximum(self.estim_lr, divide(numerator, length)))

    def _step(
        self, grad: Tensor, param: Tensor, state: DAdaptState, leaf: Leaf
    ) -> tuple[Tensor, DAdaptState]:
        correction = bias_correction(self.b1, self.b2, leaf.count)
        gamma = self.learning_rate * self.estim_lr * correction
        grad = squarable(grad)
        b = safe_sqrt(self.b2)
        past = state["grad_sum"] / (safe_sqrt(state["exp_avg_sq"]) + self.eps)
        r = b * state["numerator"] + gamma * jnp.sum(real_product(grad, past))
        s = average(state["grad_sum"], gamma * grad, b)
        m = average(state["exp_avg"], gamma * grad, self.b1)
        v = average(state["exp_avg_sq"], abs2(grad), self.b2)
        step = m / (safe_sqrt(v) + self.eps)
        step = with_decay(step, param, gamma * self.weight_decay, leaf.decays)
        return param - step, {"exp_avg": m, "exp_avg_sq": v, "grad_sum": s, "numerator": r}


def bias_correction(b1: Scalar, b2: Scalar, count: Count) -> Scalar:
    """Adam's two bias corrections, as one factor on the learning rate."""
    return debias(b1, count) / jnp.sqrt(debias(b2, count))
