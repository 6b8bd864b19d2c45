"""Prodigy, which estimates one learning rate from all of its parameters."""

import functools
from dataclasses import KW_ONLY
from typing import Self, TypedDict

import jax.numpy as jnp

from ..._base import (
    AbstractTreeRule,
    Context,
    Hyper,
    Leaf,
    OptionalHyper,
    Selector,
    hyper,
    option,
    selector,
    tracked,
)
from ..._math import (
    Magnitudes,
    Named,
    Scalar,
    Tensor,
    abs2,
    average,
    divide,
    real_product,
    safe_sqrt,
    squarable,
    times,
    total,
    widest_real_dtype,
    with_decay,
)
from .dadapt import bias_correction


class ProdigyState(TypedDict):
    exp_avg: Tensor
    exp_avg_sq: Magnitudes
    grad_sum: Tensor
    params0: Tensor
    # This parameter's term of r. If the parameter is frozen, the term is dropped with its s.
    numerator: Scalar


class Prodigy(AbstractTreeRule[ProdigyState]):
    r"""AdamW that finds its own learning rate $d$, a lower bound on the distance to a solution.

    Adam's moments $m$ and $v$ are taken of $d g$, and
    $\gamma = \eta d \sqrt{1 - \beta_2^t} / (1 - \beta_1^t)$.

    $$r \leftarrow \beta_3 r + \gamma d \langle g, \theta_0 - \theta \rangle, \qquad
    s \leftarrow \beta_3 s + \gamma d g, \qquad
    d \leftarrow \max\left(d, c \frac{r}{\|s\|_1}\right)$$

    $$\theta \leftarrow \theta - \gamma \left(
    \frac{m}{\sqrt v + d \epsilon} + \lambda \theta \right)$$

    Leave `learning_rate` at 1, or give it a schedule that peaks there. `metrics()`
    reports $d$ as `estim_lr`. Bias correction is always on, as in optax; the authors'
    package calls that `use_bias_correction=True`. While its steps are too small to change
    any weight, $d$ doubles.

    Mishchenko and Defazio, [Prodigy: an expeditiously adaptive parameter-free
    learner](https://arxiv.org/abs/2306.06101), 2024.

    Attributes:
        b3: `None` means $\sqrt{\beta_2}$.
        estim_lr0: Where $d$ starts.
        estim_lr_coef: $c$, which you can change to get a larger or smaller learning rate.
        no_decay: A selector for the parameters that are exempt from `weight_decay`, $\lambda$.
        safeguard_warmup: Use $d$ in place of $\gamma$ in the update of $s$, so that a warmup does
            not inflate the estimate.

    Example:
        ```python
        opt = eqopt.Prodigy().init(model)
        model, opt = opt.step(grads, model)
        learning_rate = opt.metrics()["estim_lr"]
        ```
    """

    learning_rate: Hyper = hyper(1.0, at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    b3: OptionalHyper = hyper(None, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, above=0)
    estim_lr0: Hyper = hyper(1e-6, above=0, initial=True)
    estim_lr_coef: Hyper = hyper(1.0, above=0)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()
    safeguard_warmup: bool = option(False)

    estim_lr: Scalar = tracked(None)

    exact_slots = ("params0",)
    traits = ("solves",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> ProdigyState:
        zero = jnp.zeros_like(param)
        return {
            "exp_avg": zero,
            "exp_avg_sq": zero.real,
            "grad_sum": zero,
            "params0": param,
            "numerator": jnp.zeros_like(self.b1),
        }

    def start(self, params: Named, ctx: Context) -> Self:
        dtype = widest_real_dtype(x.dtype for x in params.values())
        return self.evolve(estim_lr=self.estim_lr0.astype(dtype))

    def can_carry_rows(self, leaf: Leaf) -> bool:
        return False  # the numerator is a sum over all rows

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self]:
        d = self.estim_lr
        grads = {name: times(d, squarable(grad)) for name, grad in grads.items()}
        rule = self.evolve(learning_rate=self.learning_rate * d)

        sums, rule = ctx.map(rule, Prodigy._measure, grads, params)
        numerator = total(ctx.slot(rule, "numerator").values())
        length = total(jnp.abs(s).sum() for s in sums.values())
        d = jnp.maximum(d, self.estim_lr_coef * divide(numerator, length))

        # While steps are too small to change any weight, r stays 0 and could never raise d.
        peaks = (jnp.max(abs(x), initial=0) for x in params.values())
        ceiling = 1e-3 * functools.reduce(jnp.maximum, peaks, 0.0)
        is_stuck = (self.count > 1) & (numerator == 0) & (length > 0) & (d < ceiling)
        d = jnp.where(is_stuck & (self.learning_rate > 0), 2 * d, d)

        params, rule = ctx.map(rule.evolve(eps=self.eps * d), Prodigy._step, grads, params)
        return params, rule.evolve(estim_lr=d)

    def _step(
        self, grad: Tensor, param: Tensor, state: ProdigyState, leaf: Leaf
    ) -> tuple[Tensor, ProdigyState]:
        """Adam's step. `apply` has multiplied the gradient, the learning rate and `eps` by d."""
        m = average(state["exp_avg"], grad, self.b1)
        v = average(state["exp_avg_sq"], abs2(grad), self.b2)
        direction = with_decay(m / (safe_sqrt(v) + self.eps), param, self.weight_decay, leaf.decays)
        return param - self._gamma(leaf) * direction, {**state, "exp_avg": m, "exp_avg_sq": v}

    def _measure(
        self, grad: Tensor, param: Tensor, state: ProdigyState, leaf: Leaf
    ) -> tuple[Tensor, ProdigyState]:
        """The new s, and the new state. r and s are divided by `estim_lr0`, against underflow."""
        b3 = safe_sqrt(self.b2) if self.b3 is None else self.b3
        gamma = self._gamma(leaf)
        grad = grad / self.estim_lr0
        r = b3 * state["numerator"] + gamma * jnp.sum(real_product(grad, state["params0"] - param))
        weight = self.estim_lr if self.safeguard_warmup else gamma
        s = b3 * state["grad_sum"] + times(weight, grad)
        return s, {**state, "numerator": r, "grad_sum": s}

    def _gamma(self, leaf: Leaf) -> Scalar:
        return self.learning_rate * bias_correction(self.b1, self.b2, leaf.count)
