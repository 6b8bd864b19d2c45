"""Prodigy, which estimates one learning rate from all of its parameters."""

from dataclasses import KW_ONLY
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._core.annotations import Count, Flag, Named, Scalar, Slots, Tensor
from .._core.arrays import widest_real_dtype
from .._core.hyper import Hyper, OptionalHyper, hyper
from .._core.leaf import Leaf
from .._core.leafwise import Leaves
from .._core.moments import average, debias, with_decay, zeros
from .._core.numerics import abs2, divide, increment, real_product, safe_sqrt, times, total
from .._core.objective import Context
from .._core.part import tracked
from .._core.rule import AbstractRule
from .._core.selectors import Selector, selector


class Prodigy(AbstractRule):
    r"""AdamW that finds its own rate $d$, a lower bound on the distance to a solution.

    Adam's moments $m$ and $v$ are taken of $d g$, and
    $\gamma = \eta d \sqrt{1 - \beta_2^t} / (1 - \beta_1^t)$.

    $$r \leftarrow \beta_3 r + \gamma d \langle g, \theta_0 - \theta \rangle, \qquad
    s \leftarrow \beta_3 s + \gamma d g, \qquad
    d \leftarrow \max\left(d, c \frac{r}{\|s\|_1}\right)$$

    $$\theta \leftarrow \theta - \gamma \left(
    \frac{m}{\sqrt v + d \epsilon} + \lambda \theta \right)$$

    Leave `learning_rate` at 1, or give it a schedule that peaks there. `metrics()`
    reports $d$ as `estim_lr`. Bias correction is always on, as in optax; the authors'
    package calls that `use_bias_correction=True`.

    Mishchenko and Defazio, [Prodigy: an expeditiously adaptive parameter-free
    learner](https://arxiv.org/abs/2306.06101), 2024.

    Attributes:
        b3: `None` means $\sqrt{\beta_2}$.
        estim_lr0: Where $d$ starts.
        estim_lr_coef: $c$, the way to ask for a larger or smaller rate.
        no_decay: A selector for the parameters that $\lambda$, `weight_decay`, spares.
        safeguard_warmup: Put $d$ for $\gamma$ in $s$, so that a warmup does not inflate
            the estimate.

    Example:
        ```python
        opt = eqopt.Prodigy().init(model)
        model, opt = opt.step(grads, model)
        rate = opt.metrics()["estim_lr"]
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
    no_decay: Selector | None = selector()
    safeguard_warmup: bool = eqx.field(static=True, default=False)

    _estim_lr: Scalar = tracked(None)

    exact_slots: ClassVar[tuple[str, ...]] = ("params0",)

    _is_modifiable: ClassVar[bool] = False

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Slots:
        # Each parameter keeps its own term of r, which must leave with its part of s
        # if it is frozen later.
        state = zeros(param, "exp_avg", "grad_sum", real=("exp_avg_sq",))
        return state | {"params0": param} | zeros(self.b1, "numerator")

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        """Adam's part. `_apply` has multiplied the gradient, the rate and `eps` by d."""
        m = average(state["exp_avg"], grad, self.b1)
        v = average(state["exp_avg_sq"], abs2(grad), self.b2)
        direction = with_decay(m / (safe_sqrt(v) + self.eps), param, self.weight_decay, leaf)
        return param - self._rate(leaf) * direction, state | {"exp_avg": m, "exp_avg_sq": v}

    def _measure_leaf(
        self, grad: Tensor, param: Tensor, d: Scalar, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        """The new s, and a state with the new r and s. Both are over `estim_lr0`, for range."""
        b3 = safe_sqrt(self.b2) if self.b3 is None else self.b3
        rate, grad = self._rate(leaf), grad / self.estim_lr0
        r = b3 * state["numerator"] + rate * jnp.sum(real_product(grad, state["params0"] - param))
        s = b3 * state["grad_sum"] + times(d if self.safeguard_warmup else rate, grad)
        return s, state | {"numerator": r, "grad_sum": s}

    def _rate(self, leaf: Leaf) -> Scalar:
        correction = debias(self.b1, leaf.count) / jnp.sqrt(debias(self.b2, leaf.count))
        return self.learning_rate * correction

    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        count, d, rule = increment(self.count), self._estim_lr, self._now(context)
        grads = {name: times(d, grad) for name, grad in grads.items()}
        rule = rule._with(learning_rate=times(rule.learning_rate, d))

        sums, measured = Leaves(rule, count).update(
            Prodigy._measure_leaf, grads, params, dict.fromkeys(params, d)
        )
        measured = {slot: measured[slot] for slot in measured.keys() & {"numerator", "grad_sum"}}
        numerator = total(r.sum() for r in measured.get("numerator", {}).values())
        estimate = divide(numerator, total(jnp.abs(s).sum() for s in sums.values()))
        d = jnp.maximum(d, times(rule.estim_lr_coef, estimate).astype(d.dtype))

        leaves = Leaves(rule._with(eps=times(rule.eps, d)), count)
        params, state = leaves.update(Prodigy.step_leaf, grads, params)
        return params, self._with(state=state | measured, _count=count, _estim_lr=d), True

    def _start(self, params: Named) -> Self:
        dtype = widest_real_dtype(param.dtype for param in params.values())
        return self._with(_estim_lr=jnp.array(self._at(self.count).estim_lr0, dtype))

    def _own_metrics(self, count: Count) -> dict[str, Array]:
        return super()._own_metrics(count) | {"estim_lr": self._estim_lr}
