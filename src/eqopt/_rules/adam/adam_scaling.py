"""Variants of Adam that change what the step is divided by."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import TypedDict

import jax.numpy as jnp

from ..._base import AbstractRule, Hyper, Leaf, Selector, hyper, option, required_hyper, selector
from ..._math import (
    Magnitudes,
    Moments,
    Scalar,
    Tensor,
    abs2,
    adam_direction,
    adam_divisor,
    average,
    clip,
    debias,
    divide,
    momentum_estimate,
    safe_sqrt,
    with_decay,
    zero_moments,
)


class Adamax(AbstractRule[Moments]):
    r"""Adam with a decaying maximum in place of the root mean square.

    $$m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad
    v \leftarrow \max(\beta_2 v, |g| + \epsilon), \qquad
    \theta \leftarrow \theta - \eta \frac{\hat m}{v}$$

    $\epsilon$ sits inside the maximum, as in optax and PyTorch. `jax.example_libraries`
    adds it afterwards, which changes the divisor by less than $\epsilon$.

    Kingma and Ba, [Adam](https://arxiv.org/abs/1412.6980), 2015, section 7.1.

    Example:
        ```python
        opt = eqopt.Adamax(2e-3).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)

    elementwise = True

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Moments:
        return zero_moments(param)

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Moments, leaf: Leaf
    ) -> tuple[Tensor, Moments]:
        mu = average(state["mu"], grad, self.b1)
        nu = jnp.maximum(self.b2 * state["nu"], jnp.abs(grad) + self.eps)
        direction = debias(self.b1, leaf.count) * mu / nu
        return param - self.learning_rate * direction, {"mu": mu, "nu": nu}


class AMSGradState(TypedDict):
    mu: Tensor
    nu: Magnitudes
    nu_max: Magnitudes


class AMSGrad(AbstractRule[AMSGradState]):
    r"""Adam that divides by the largest second moment so far.

    $$v_{\max} \leftarrow \max(v_{\max}, \hat v), \qquad \theta \leftarrow
    \theta - \eta \frac{\hat m}{\sqrt{v_{\max} + \bar\epsilon} + \epsilon}$$

    The maximum is taken after bias correction, as in optax; PyTorch takes it before.
    The paper has no correction: set `bias_correction_mu` and `bias_correction_nu` to
    false for that.

    Reddi, Kale and Kumar, [On the convergence of Adam and
    beyond](https://arxiv.org/abs/1904.09237), 2018.

    Example:
        ```python
        opt = eqopt.AMSGrad(1e-3).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    bias_correction_mu: bool = option(True)
    bias_correction_nu: bool = option(True)

    elementwise = True
    traits = ("squares",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> AMSGradState:
        return {**zero_moments(param), "nu_max": jnp.zeros_like(param.real)}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: AMSGradState, leaf: Leaf
    ) -> tuple[Tensor, AMSGradState]:
        mu = average(state["mu"], grad, self.b1)
        nu = average(state["nu"], abs2(grad), self.b2)
        mu_hat = debias(self.b1, leaf.count) * mu if self.bias_correction_mu else mu
        nu_hat = debias(self.b2, leaf.count) * nu if self.bias_correction_nu else nu
        nu_max = jnp.maximum(state["nu_max"], nu_hat)
        direction = mu_hat / (safe_sqrt(nu_max + self.eps_root) + self.eps)
        return param - self.learning_rate * direction, {"mu": mu, "nu": nu, "nu_max": nu_max}


class AdaBelief(AbstractRule[Moments]):
    r"""Adam that divides by how far the gradient strays from its running mean.

    $$v \leftarrow \beta_2 v + (1 - \beta_2) |g - m|^2 + \bar\epsilon, \qquad
    \theta \leftarrow \theta - \eta \left(
    \frac{\hat m}{\sqrt{\hat v} + \epsilon} + \lambda \theta \right)$$

    $\bar\epsilon$ is `eps_root`. `no_decay` is a selector for the parameters that are exempt from
    `weight_decay`, $\lambda$.

    Zhuang et al., [AdaBelief optimizer: adapting stepsizes by the belief in observed
    gradients](https://arxiv.org/abs/2010.07468), 2020.

    Example:
        ```python
        opt = eqopt.AdaBelief(1e-3).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-16, at_least=0)
    eps_root: Hyper = hyper(1e-16, at_least=0)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()
    nesterov: bool = option(False)

    # Rounding noise in `mu` would count as a deviation of the gradient from its mean.
    exact_slots = ("mu",)
    decoupled_decay = True
    elementwise = True
    traits = ("squares",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Moments:
        return zero_moments(param)

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Moments, leaf: Leaf
    ) -> tuple[Tensor, Moments]:
        mu = average(state["mu"], grad, self.b1)
        nu = average(state["nu"], abs2(grad - mu), self.b2) + self.eps_root
        mu_hat = momentum_estimate(mu, grad, self.b1, leaf.count, self.nesterov)
        direction = mu_hat / adam_divisor(nu, self.b2, leaf.count, self.eps)
        direction = with_decay(direction, param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * direction, {"mu": mu, "nu": nu}


class Yogi(AbstractRule[Moments]):
    r"""Adam whose second moment changes additively, so that it forgets slowly.

    $$v \leftarrow v - (1 - \beta_2) \operatorname{sign}(v - |g|^2) |g|^2, \qquad
    \theta \leftarrow \theta - \eta \frac{\hat m}{\sqrt{\hat v + \bar\epsilon} + \epsilon}$$

    $v$ starts at `initial_accumulator_value`. Both moments are debiased, as in optax.

    Zaheer et al., [Adaptive methods for nonconvex
    optimization](https://papers.nips.cc/paper/8186-adaptive-methods-for-nonconvex-optimization),
    2018.

    Example:
        ```python
        opt = eqopt.Yogi(1e-2).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-3, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    initial_accumulator_value: Hyper = hyper(1e-6, at_least=0, initial=True)

    elementwise = True
    traits = ("squares",)
    slot_family = "moments"

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Moments:
        nu = jnp.full_like(param.real, self.initial_accumulator_value)
        return {"mu": jnp.zeros_like(param), "nu": nu}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Moments, leaf: Leaf
    ) -> tuple[Tensor, Moments]:
        mu = average(state["mu"], grad, self.b1)
        nu = state["nu"] - (1 - self.b2) * jnp.sign(state["nu"] - abs2(grad)) * abs2(grad)
        divisor = adam_divisor(nu, self.b2, leaf.count, self.eps, self.eps_root)
        direction = debias(self.b1, leaf.count) * mu / divisor
        return param - self.learning_rate * direction, {"mu": mu, "nu": nu}


class RAdam(AbstractRule[Moments]):
    r"""Adam with a built-in warmup, from the variance of its adaptive learning rate.

    $$\rho_\infty = \frac{2}{1 - \beta_2} - 1, \qquad
    \rho = \rho_\infty - \frac{2 t \beta_2^t}{1 - \beta_2^t}, \qquad
    r = \sqrt{\frac{(\rho - 4)(\rho - 2) \rho_\infty}
    {(\rho_\infty - 4)(\rho_\infty - 2) \rho}}$$

    The step is $r$ times Adam's once $\rho$ has reached `threshold`, and $\eta \hat m$
    until then.

    Liu et al., [On the variance of the adaptive learning rate and
    beyond](https://arxiv.org/abs/1908.03265), 2020.

    Example:
        ```python
        opt = eqopt.RAdam(1e-3).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    eps_root: Hyper = hyper(0.0, at_least=0)
    threshold: Hyper = hyper(5.0, at_least=4)
    nesterov: bool = option(False)

    elementwise = True
    traits = ("squares",)
    slot_family = "moments"

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Moments:
        return zero_moments(param)

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Moments, leaf: Leaf
    ) -> tuple[Tensor, Moments]:
        adaptive, state = adam_direction(
            grad, state, leaf.count, self.b1, self.b2, self.eps, self.eps_root, self.nesterov
        )
        plain = momentum_estimate(state["mu"], grad, self.b1, leaf.count, self.nesterov)
        t = leaf.count.astype(self.b2.dtype)
        limit = 2 / (1 - self.b2) - 1
        # Two large terms nearly cancel, so 1 - b2**t would be too coarse in float32.
        rho = limit + 2 * t * self.b2**t / jnp.expm1(t * jnp.log(self.b2))
        ratio = divide((rho - 4) * (rho - 2) * limit, (limit - 4) * (limit - 2) * rho)
        rectifier = safe_sqrt(jnp.maximum(ratio, 0))
        direction = jnp.where(rho >= self.threshold, rectifier * adaptive, plain)
        return param - self.learning_rate * direction, state


def _fourth_root(step: Scalar) -> Scalar:
    return step**0.25


class ADOPT(AbstractRule[Moments]):
    r"""Adam that normalises each gradient using only earlier ones, before applying momentum.

    $$m \leftarrow \beta_1 m + (1 - \beta_1) \operatorname{clip}\left(
    \frac{g}{\max(\sqrt v, \epsilon)}, c_t \right), \qquad
    \theta \leftarrow \theta - \eta m, \qquad
    v \leftarrow \beta_2 v + (1 - \beta_2) |g|^2$$

    The first gradient only sets $v = |g|^2$, and leaves the weights unchanged. $c_t$ is
    `clip_value_fn` of the number of earlier gradients, by default its fourth root;
    `use_clipping=False` leaves the clip out.

    Taniguchi et al., [ADOPT: modified Adam can converge with any β2 with the optimal
    rate](https://arxiv.org/abs/2411.02853), 2024.

    Example:
        ```python
        opt = eqopt.ADOPT(1e-3).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.9999, at_least=0, below=1)
    eps: Hyper = hyper(1e-6, above=0)
    nesterov: bool = option(False)
    use_clipping: bool = option(True)
    clip_value_fn: Callable = option(_fourth_root)

    elementwise = True
    traits = ("squares",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Moments:
        return zero_moments(param)

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Moments, leaf: Leaf
    ) -> tuple[Tensor, Moments]:
        first = leaf.count == 1
        scaled = jnp.where(first, 0, grad) / jnp.maximum(safe_sqrt(state["nu"]), self.eps)
        if self.use_clipping:
            limit = self.clip_value_fn((leaf.count - 1).astype(self.eps.dtype))
            scaled = clip(scaled, jnp.asarray(limit, self.eps.dtype))
        mu = average(state["mu"], scaled, self.b1)
        nu = average(state["nu"], abs2(grad), jnp.where(first, 0, self.b2))
        direction = average(mu, scaled, self.b1) if self.nesterov else mu
        return param - self.learning_rate * direction, {"mu": mu, "nu": nu}
