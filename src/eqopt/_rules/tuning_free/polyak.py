"""Rules that take their step length from how far the loss is above its lower bound."""

import abc
from dataclasses import KW_ONLY
from typing import Literal, NotRequired, Self, TypedDict

import jax.numpy as jnp
from jaxtyping import Array

from ..._base import (
    AbstractTreeRule,
    Context,
    Hyper,
    Leaf,
    Selector,
    hyper,
    option,
    selector,
    tracked,
)
from ..._math import (
    Count,
    Magnitudes,
    Named,
    NoSlots,
    Scalar,
    Tensor,
    abs2,
    adam_divisor,
    average,
    debias,
    divide,
    dot,
    increment,
    real_product,
    squarable,
    times,
    total,
)


def _polyak_step_size(gap: Scalar, slope: Scalar, largest: Scalar) -> Scalar:
    """`min(gap / slope, largest)`, without the overflow of a quotient that is not used."""
    is_capped = gap >= largest * slope
    return jnp.where(is_capped, largest, divide(gap, jnp.where(is_capped, 1, slope)))


class PolyakSGD(AbstractTreeRule[NoSlots]):
    r"""Gradient descent with the step size at which the linearised loss would reach `f_min`.

    $$\theta \leftarrow \theta - s \min\left(
    \frac{f - f_{\min}}{\|g\|^2 + \epsilon}, \eta_{\max} \right) g$$

    It needs the loss $f$: use `descend`, or `step(grads, model, value=loss)`. `metrics()`
    reports the factor on $g$ as `estim_lr`.

    Loizou et al., [Stochastic Polyak step-size for SGD](https://arxiv.org/abs/2002.10542),
    2021.

    Attributes:
        scaling: $s$. If you want a schedule, pass it here. The formula is the one that optax
            documents. optax's code also puts $s g$ in the norm, so that a smaller $s$ can lengthen
            a step.
        variant: With `"sps"`, a loss below `f_min` causes a step uphill. With `"sps+"` no step is
            taken.

    Example:
        ```python
        opt = eqopt.PolyakSGD().init(model)
        model, opt, loss = opt.descend(loss_fn, model, batch)
        ```
    """

    max_learning_rate: Hyper = hyper(1.0, at_least=0)
    _: KW_ONLY
    scaling: Hyper = hyper(1.0, at_least=0)
    f_min: Hyper = hyper(0.0)
    eps: Hyper = hyper(0.0, at_least=0)
    variant: Literal["sps", "sps+"] = option("sps")

    estim_lr: Scalar = tracked(0.0)

    needs = ("value",)
    traits = ("solves",)

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self]:
        gap = ctx.value - self.f_min
        if self.variant == "sps+":
            gap = jnp.maximum(gap, 0)
        slope = dot(grads, grads) + self.eps
        step_size = self.scaling * _polyak_step_size(gap, slope, self.max_learning_rate)
        params = {name: x - times(step_size, grads[name]) for name, x in params.items()}
        return params, self.evolve(estim_lr=step_size)


class MoMoState(TypedDict):
    exp_avg: Tensor
    exp_avg_sq: NotRequired[Magnitudes]
    # This parameter's term of gamma. If the parameter is frozen, the term is dropped with its d.
    gamma: Scalar


class AbstractMoMo(AbstractTreeRule[MoMoState]):
    """A Polyak step on the average of the past linear models of the loss."""

    learning_rate: Hyper = hyper(1.0, at_least=0)
    _: KW_ONLY
    lower_bound: Hyper = hyper(0.0)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()
    adapt_lower_bound: bool = option(False)

    estim_lr: Scalar = tracked(0.0)
    _value: Scalar = tracked(0.0)
    _age: Count = tracked(0)  # how many losses `_value` averages, even if schedules restart
    _bound: Scalar = tracked(None)

    needs = ("value",)
    traits = ("solves",)
    exact_slots = ("exp_avg",)  # its product with the weights nearly cancels gamma

    @abc.abstractmethod
    def _averaged(self, old: Array, new: Array, count: Count) -> Array: ...

    def _debiased(self, mean: Array, count: Count) -> Array:
        return mean

    def _direction(self, grad: Tensor, state: MoMoState, leaf: Leaf) -> tuple[Tensor, MoMoState]:
        return state["exp_avg"], state

    def init_leaf(self, param: Tensor, leaf: Leaf) -> MoMoState:
        return {"exp_avg": jnp.zeros_like(param), "gamma": jnp.zeros((), param.real.dtype)}

    def can_carry_rows(self, leaf: Leaf) -> bool:
        return False  # gamma is a sum over all rows

    def start(self, params: Named, ctx: Context) -> Self:
        return self.evolve(_bound=self.lower_bound)

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self]:
        age = increment(self._age)
        leaves = {name: ctx.leaf(self, name) for name in params}

        def debiased(means: Named) -> Named:
            return {name: self._debiased(x, leaves[name].count) for name, x in means.items()}

        value = self._averaged(self._value, ctx.value, age)
        directions, rule = ctx.map(self, AbstractMoMo._accumulate, grads, params)
        d = debiased(ctx.slot(rule, "exp_avg"))
        gamma = debiased(ctx.slot(rule, "gamma"))
        # The model of the loss is `intercept + <d, params>`. `slope` is its fall per unit step.
        intercept = self._debiased(value, age) - total(gamma.values())
        slope = dot(d, directions)

        ratio = 1 + self.learning_rate * self.weight_decay
        shrunk = {n: times(1 / ratio, x) if leaves[n].decays else x for n, x in params.items()}
        height = intercept + dot(d, shrunk)
        bound = self.lower_bound
        if self.adapt_lower_bound:
            bound = jnp.maximum(jnp.where(height < self._bound, height / 2, self._bound), bound)
        gap = ratio * jnp.maximum(height - bound, 0)
        step_size = _polyak_step_size(gap, slope, self.learning_rate)
        if self.adapt_lower_bound:
            halfway = intercept + dot(d, params) - step_size * slope / 2
            bound = jnp.maximum(halfway, self.lower_bound)

        params = {name: x - times(step_size, directions[name]) for name, x in shrunk.items()}
        return params, rule.evolve(estim_lr=step_size, _value=value, _age=age, _bound=bound)

    def _accumulate(
        self, grad: Tensor, param: Tensor, state: MoMoState, leaf: Leaf
    ) -> tuple[Tensor, MoMoState]:
        grad = squarable(grad)
        d = self._averaged(state["exp_avg"], grad, leaf.count)
        gamma = self._averaged(state["gamma"], jnp.sum(real_product(grad, param)), leaf.count)
        return self._direction(grad, {**state, "exp_avg": d, "gamma": gamma}, leaf)


class MoMo(AbstractMoMo):
    r"""SGD with momentum, whose step stops where a model of the loss meets its lower bound.

    $\bar f$, $d$ and $\gamma$ are moving averages of the loss, of $g$ and of
    $\langle g, \theta \rangle$, each initialised to its first value, and $\rho = 1 + \eta \lambda$.

    $$\tau = \min\left( \eta, \frac{\left( \rho (\bar f - f_* - \gamma) +
    \langle d, \theta \rangle \right)_+}{\|d\|^2} \right), \qquad
    \theta \leftarrow \theta / \rho - \tau d$$

    So a learning rate $\eta$ that is too large does little harm. It needs the loss: use `descend`,
    or `step(grads, model, value=loss)`. `metrics()` reports $\tau$ as `estim_lr`. The decay
    is optax's; the paper divides $\tau d$ by $\rho$ too.

    Schaipp et al., [MoMo: momentum models for adaptive learning
    rates](https://arxiv.org/abs/2305.07583), 2024.

    Attributes:
        lower_bound: $f_*$.
        no_decay: A selector for the parameters that are exempt from `weight_decay`, $\lambda$.
        adapt_lower_bound: Estimate $f_*$ as it goes, never below `lower_bound`.

    Example:
        ```python
        opt = eqopt.MoMo().init(model)
        model, opt, loss = opt.descend(loss_fn, model, batch)
        ```
    """

    _: KW_ONLY
    beta: Hyper = hyper(0.9, at_least=0, below=1)

    def _averaged(self, old: Array, new: Array, count: Count) -> Array:
        return average(old, new, jnp.where(count == 1, 0, self.beta))


class MoMoAdam(AbstractMoMo, AbstractTreeRule[MoMoState]):
    r"""Adam, whose step stops where a model of the loss meets its lower bound.

    The arguments and symbols are those of `MoMo`, with averages that are debiased as Adam's
    are, and $D = \sqrt{\hat v} + \epsilon$.

    $$\tau = \min\left( \eta, \frac{\left( \rho (\bar f - f_* - \gamma) +
    \langle d, \theta \rangle \right)_+}{\langle d, d / D \rangle} \right), \qquad
    \theta \leftarrow \theta / \rho - \tau d / D$$

    Schaipp et al., [MoMo: momentum models for adaptive learning
    rates](https://arxiv.org/abs/2305.07583), 2024.

    Example:
        ```python
        opt = eqopt.MoMoAdam().init(model)
        model, opt, loss = opt.descend(loss_fn, model, batch)
        ```
    """

    learning_rate: Hyper = hyper(1e-2, at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, above=0)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> MoMoState:
        return {**super().init_leaf(param, leaf), "exp_avg_sq": jnp.zeros_like(param.real)}

    def _averaged(self, old: Array, new: Array, count: Count) -> Array:
        return average(old, new, self.b1)

    def _debiased(self, mean: Array, count: Count) -> Array:
        return times(debias(self.b1, count), mean)

    def _direction(self, grad: Tensor, state: MoMoState, leaf: Leaf) -> tuple[Tensor, MoMoState]:
        v = average(state["exp_avg_sq"], abs2(grad), self.b2)
        divisor = adam_divisor(v, self.b2, leaf.count, self.eps)
        return self._debiased(state["exp_avg"], leaf.count) / divisor, {**state, "exp_avg_sq": v}
