"""Rules that take their learning rate from an estimate of the distance to a solution."""

import abc
import math
import numbers
from dataclasses import KW_ONLY
from typing import Any, Literal, Self, TypedDict

import equinox as eqx
import jax.numpy as jnp

from ..._base import (
    AbstractTreeRule,
    Context,
    Hyper,
    Leaf,
    OptionalHyper,
    Selector,
    hyper,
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
    debias,
    divide,
    dot,
    over_root,
    real_product,
    safe_sqrt,
    select,
    squarable,
    times,
    total,
    widest_real_dtype,
    with_decay,
)


class DoGState(TypedDict):
    init_params: Tensor
    # Its terms of the two sums, which must leave with it if it is frozen.
    sq_distance: Scalar
    sq_grads: Scalar


class AbstractDoG(AbstractTreeRule[DoGState]):
    """SGD that steps by the farthest distance from the start, over a root sum of squares."""

    learning_rate: Hyper = hyper(1.0, at_least=0)
    _: KW_ONLY
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()

    estim_lr: Scalar = tracked(0.0)
    _guess: Scalar = tracked(0.0)  # of the distance, or 0 before the first update

    exact_slots = ("init_params",)
    traits = ("solves",)

    @abc.abstractmethod
    def _first_guess(self, params: Named) -> Scalar | float: ...

    @abc.abstractmethod
    def _weight(self, distance: Scalar) -> Scalar:
        """That of this step's gradient in the sum of squares."""

    @abc.abstractmethod
    def _rate(self, distance: Scalar, squares: Scalar) -> Scalar: ...

    def init_leaf(self, param: Tensor, leaf: Leaf) -> DoGState:
        zero = jnp.zeros((), param.real.dtype)
        return {"init_params": param, "sq_distance": zero, "sq_grads": zero}

    def can_carry_rows(self, leaf: Leaf) -> bool:
        return False  # both squared lengths are sums over all rows

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self]:
        starts, farthest = ctx.slot(self, "init_params"), ctx.slot(self, "sq_distance")
        now = {name: jnp.sum(abs2(x - starts[name])) for name, x in params.items()}
        farthest = select(total(now.values()) > total(farthest.values()), now, farthest)
        guess = jnp.where(self._guess > 0, self._guess, self._first_guess(params))
        distance = jnp.maximum(guess, safe_sqrt(total(farthest.values())))

        rule = ctx.with_slots(self, sq_distance=farthest)
        grads, rule = ctx.map(rule, AbstractDoG._gather, grads, params, self._weight(distance))
        estim_lr = self._rate(distance, total(ctx.slot(rule, "sq_grads").values()))
        steps = {name: times(self.learning_rate * estim_lr, grad) for name, grad in grads.items()}
        moved = {name: x - steps[name] for name, x in params.items()}

        # Steps that rounding swallows add nothing to the distance, and so could never grow.
        taken = {name: x - moved[name] for name, x in params.items()}
        length, reached, size = (safe_sqrt(dot(x, x)) for x in (steps, taken, params))
        is_stuck = (reached < length / 2) & (distance < 1e-3 * size)
        guess = jnp.where(is_stuck, 2 * jnp.maximum(distance, length), guess)
        return moved, rule.evolve(estim_lr=estim_lr, _guess=guess)

    def _gather(
        self, grad: Tensor, param: Tensor, weight: Scalar, state: DoGState, leaf: Leaf
    ) -> tuple[Tensor, DoGState]:
        grad = squarable(with_decay(grad, param, self.weight_decay, leaf.decays))
        return grad, {**state, "sq_grads": state["sq_grads"] + times(weight, jnp.sum(abs2(grad)))}


def _as_init_step(value: Any) -> Any:
    kind, size = value if isinstance(value, tuple | list) and len(value) == 2 else (None, None)
    is_positive = isinstance(size, numbers.Real) and 0 < float(size) < math.inf
    if kind in ("heuristic", "distance", "learning_rate") and is_positive:
        return kind, float(value[1])
    raise ValueError(
        "DoG's init_step must be a pair of 'heuristic', 'distance' or 'learning_rate' and a "
        f"positive number, not {value!r}."
    )


class DoG(AbstractDoG):
    r"""Distance over gradients: SGD with no learning rate to tune.

    $$r \leftarrow \max(r, \|\theta - \theta_0\|), \qquad v \leftarrow v + \|g\|^2, \qquad
    \theta \leftarrow \theta - \eta \frac{r}{\sqrt{v + \epsilon}} g$$

    Leave `learning_rate` at 1. `metrics()` reports the fraction as `estim_lr`. While the steps are
    too small to change the weights, $r$ doubles. The paper evaluates an average of the weights,
    which `AverageWeights` keeps.

    Ivgi, Hinder and Carmon, [DoG is SGD's best friend](https://arxiv.org/abs/2302.12022),
    2023.

    Attributes:
        init_step: `("heuristic", c)` starts $r$ at $c (1 + \|\theta_0\|)$ and
            `("distance", c)` at $c$. `("learning_rate", c)` takes a first step of $c g$.
        weight_decay: The multiple of the weights that is added to $g$.
        no_decay: A selector for the parameters that are exempt from weight decay.

    Example:
        ```python
        opt = eqopt.DoG().init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    _: KW_ONLY
    init_step: tuple[Literal["heuristic", "distance", "learning_rate"], float] = eqx.field(
        static=True, default=("heuristic", 1e-6), converter=_as_init_step
    )
    eps: Hyper = hyper(1e-8, at_least=0)

    def _first_guess(self, params: Named) -> Scalar | float:
        kind, size = self.init_step
        if kind == "heuristic":
            return size * (1 + safe_sqrt(dot(params, params)))
        return size if kind == "distance" else 0.0

    def _weight(self, distance: Scalar) -> Scalar:
        return jnp.ones_like(distance)

    def _rate(self, distance: Scalar, squares: Scalar) -> Scalar:
        return jnp.where(distance == 0, self.init_step[1], over_root(distance, squares, self.eps))


class DoWG(AbstractDoG):
    r"""Distance over weighted gradients: `DoG` with more weight on late gradients.

    $$r \leftarrow \max(r, \|\theta - \theta_0\|), \qquad v \leftarrow v + r^2 \|g\|^2, \qquad
    \theta \leftarrow \theta - \eta \frac{r^2}{\sqrt v + \epsilon} g$$

    Leave `learning_rate` at 1. `metrics()` reports the fraction as `estim_lr`. While the steps are
    too small to change the weights, $r$ doubles.

    Khaled, Mishchenko and Jin, [DoWG unleashed](https://arxiv.org/abs/2305.16284), 2023.

    Attributes:
        init_estim_sq_dist: Where $r^2$ starts. `None` means `eps`.
        weight_decay: The multiple of the weights that is added to $g$.
        no_decay: A selector for the parameters that are exempt from weight decay.

    Example:
        ```python
        opt = eqopt.DoWG().init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    _: KW_ONLY
    init_estim_sq_dist: OptionalHyper = hyper(None, above=0, initial=True)
    eps: Hyper = hyper(1e-4, above=0)

    def _first_guess(self, params: Named) -> Scalar:
        return jnp.sqrt(self.eps if self.init_estim_sq_dist is None else self.init_estim_sq_dist)

    def _weight(self, distance: Scalar) -> Scalar:
        return distance**2

    def _rate(self, distance: Scalar, squares: Scalar) -> Scalar:
        return distance**2 / (safe_sqrt(squares) + self.eps)


class DAdaptState(TypedDict):
    exp_avg: Tensor
    exp_avg_sq: Magnitudes
    grad_sum: Tensor
    numerator: Scalar  # its term of r, which must leave with its part of s if it is frozen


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
        zero, r = jnp.zeros_like(param), jnp.zeros((), param.real.dtype)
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
        correction = debias(self.b1, leaf.count) / jnp.sqrt(debias(self.b2, leaf.count))
        rate = self.learning_rate * self.estim_lr * correction
        grad, b = squarable(grad), safe_sqrt(self.b2)
        past = state["grad_sum"] / (safe_sqrt(state["exp_avg_sq"]) + self.eps)
        r = b * state["numerator"] + rate * jnp.sum(real_product(grad, past))
        s = average(state["grad_sum"], rate * grad, b)
        m = average(state["exp_avg"], rate * grad, self.b1)
        v = average(state["exp_avg_sq"], abs2(grad), self.b2)
        step = m / (safe_sqrt(v) + self.eps)
        step = with_decay(step, param, rate * self.weight_decay, leaf.decays)
        return param - step, {"exp_avg": m, "exp_avg_sq": v, "grad_sum": s, "numerator": r}
