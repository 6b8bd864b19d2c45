"""Transforms that regularize: weight decay, centring and noise."""

from dataclasses import KW_ONLY
from typing import Self

import jax
import jax.numpy as jnp

from .._base import (
    AbstractTransform,
    AbstractTreeTransform,
    Context,
    Hyper,
    Leaf,
    Role,
    Selector,
    hyper,
    required_hyper,
    selector,
)
from .._math import Named, Slots, Tensor, increment, safe_sqrt, times, with_decay


class AddDecayedWeights(AbstractTransform):
    r"""Add a multiple of the weights to the gradient.

    $$g \leftarrow g + \lambda \theta$$

    `no_decay` is a selector for the parameters that are exempt from `weight_decay`, $\lambda$.
    Before `Adam` this is an L2 penalty, which passes through the moments. Between
    `ScaleByAdam` and `SGD` it is the decoupled decay of `AdamW`.

    Example:
        ```python
        decay = eqopt.AddDecayedWeights(5e-4, no_decay=eqopt.Role.BIAS)
        opt = eqopt.Chain(decay, eqopt.SGD(0.1, momentum=0.9)).init(model)
        ```
    """

    weight_decay: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    no_decay: Selector = selector()

    needs_params = True
    elementwise = True

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return not leaf.decays

    def update_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        return with_decay(grad, param, self.weight_decay, leaf.decays), state


class Centralize(AbstractTransform):
    r"""Subtract from each output unit's gradient its mean over that unit's inputs.

    $$g_{ij} \leftarrow g_{ij} - \frac{1}{n} \sum_{k=1}^n g_{ik}$$

    A unit is a row of an `(out, in)` matrix, one filter of a convolution or one feature of
    an embedding. Biases and the parameters of norms are left alone, stacked or not. So is a unit
    with a single input, because its centred gradient would always be zero.

    Yong et al., [Gradient centralization](https://arxiv.org/abs/2004.01461), 2020.

    Example:
        ```python
        opt = eqopt.Chain(eqopt.Centralize(), eqopt.SGD(0.1)).init(model)
        ```
    """

    def start(self, params: Named, ctx: Context) -> Self:
        for name in params:
            ctx.parameters[name].axes.require_known(type(self).__name__, name)
        return self

    def update_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        *_, fan_in = leaf.axes.matrix_shape
        if fan_in < 2 or leaf.role is Role.NORM:
            return grad, state
        return grad - jnp.mean(grad, leaf.axes.inputs, keepdims=True), state


class AddNoise(AbstractTreeTransform):
    r"""Add Gaussian noise whose variance falls as training goes on.

    $$g \leftarrow g + \mathcal{N}(0, \eta / t^\gamma), \qquad t = 1, 2, \dots$$

    Each parameter gets a draw of its own at each step, fixed by the integer `seed` and the
    step. The seed is a hyperparameter, so checkpoints hold it and `vmap` can sweep it.

    Neelakantan et al., [Adding gradient noise improves learning for very deep
    networks](https://arxiv.org/abs/1511.06807), 2015.

    Example:
        ```python
        opt = eqopt.Chain(eqopt.AddNoise(0.01, 0.55, seed=7), eqopt.SGD(0.1)).init(model)
        ```
    """

    eta: Hyper = required_hyper(at_least=0)
    gamma: Hyper = required_hyper(at_least=0)
    seed: Hyper = hyper(0, integer=True)

    def apply(self, grads: Named, params: Named | None, ctx: Context) -> tuple[Named, Self]:
        # This is the transform's own count. The count that schedules see does not advance while an
        # inner optimizer accumulates.
        count = increment(self.count)
        annealing = count.astype(self.gamma.dtype) ** (-self.gamma / 2)
        deviation = times(annealing, safe_sqrt(self.eta))

        # Frozen parameters get keys too, so that groups with one seed share no draw.
        names = sorted(ctx.parameters)
        key = jax.random.fold_in(jax.random.key(self.seed), count)
        keys = dict(zip(names, jax.random.split(key, len(names)), strict=True))
        noisy = {}
        for name, grad in grads.items():
            noise = jax.random.normal(keys[name], grad.shape, grad.dtype)
            noisy[name] = grad + times(deviation, noise)
        return noisy, self
