"""Adafactor, which keeps a matrix's second moment as a row and a column."""

import math
from dataclasses import KW_ONLY
from typing import Any, NotRequired, TypedDict

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._base import (
    AbstractRule,
    Axes,
    Hyper,
    Leaf,
    OptionalHyper,
    Selector,
    hyper,
    option,
    selector,
)
from ..._math import Magnitudes, Scalar, Tensor, abs2, average, over_root, safe_sqrt, with_decay


class AdafactorState(TypedDict):
    v: NotRequired[Magnitudes]
    v_row: NotRequired[Float[Array, "*rows"]]
    v_col: NotRequired[Float[Array, "*cols"]]
    ema: NotRequired[Tensor]


class Adafactor(AbstractRule[AdafactorState]):
    r"""RMSProp with a factored second moment, and steps in proportion to the weights.

    With $\beta = 1 - t^{-c}$, $R$ and $C$ are moving averages of the row and column means
    of $|g|^2 + \epsilon$:

    $$u = g \sqrt{\frac{\operatorname{mean}(R)}{R\,C}}, \qquad
    \theta \leftarrow \theta - \eta \max(\operatorname{RMS}(\theta), 10^{-3})
    \frac{u}{\max(1, \operatorname{RMS}(u) / d)} - \lambda \theta$$

    A layer is factored over its two longest axes. Layers stacked by `vmap` each have
    their own factors and RMS. The paper's learning rate is $\min(10^{-2}, 1 / \sqrt t)$.
    Without a learning rate, $\eta$ is 1, as in optax.

    Shazeer and Stern, [Adafactor: adaptive learning rates with sublinear memory
    cost](https://arxiv.org/abs/1804.04235), 2018.

    Attributes:
        min_dim_size_to_factor: A layer without two axes this long keeps a full moment.
        decay_rate: $c$.
        decay_offset: Subtracted from $t$, which stays at least 1.
        multiply_by_parameter_scale: If false, leave out the RMS of the weights.
        clipping_threshold: $d$, or `None` for no clipping.
        momentum: The decay of a moving average of the step, which is taken after the step has been
            multiplied by the learning rate.
        weight_decay_rate: $\lambda$. As in optax, the learning rate does not multiply it.
        no_decay: A selector for the parameters that are exempt from weight decay.
        factored: If false, every layer keeps a full moment.

    Example:
        ```python
        opt = eqopt.Adafactor(1e-2).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = hyper(1.0, at_least=0)
    _: KW_ONLY
    min_dim_size_to_factor: int = option(128, at_least=0)
    decay_rate: Hyper = hyper(0.8, at_least=0)
    decay_offset: Hyper = hyper(0, integer=True)
    multiply_by_parameter_scale: bool = option(True)
    clipping_threshold: OptionalHyper = hyper(1.0, above=0, optional=True)
    momentum: OptionalHyper = hyper(None, at_least=0, below=1)
    weight_decay_rate: Hyper = hyper(0.0, at_least=0, at_most=1)
    no_decay: Selector = selector()
    eps: Hyper = hyper(1e-30, at_least=0)
    factored: bool = option(True)

    traits = ("squares",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> AdafactorState:
        factors = self._factors(leaf.axes)
        state: Any = {slot: jnp.zeros_like(param.real.sum(axis)) for slot, axis in factors.items()}
        if not factors:
            state["v"] = jnp.zeros_like(param.real)
        if self.momentum is not None:
            state["ema"] = jnp.zeros_like(param)
        return state

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: AdafactorState, leaf: Leaf
    ) -> tuple[Tensor, AdafactorState]:
        direction, moments = self._normalized(grad, state, leaf)
        if self.clipping_threshold is not None:
            direction /= jnp.maximum(1, _rms(direction, leaf.axes) / self.clipping_threshold)
        step = self.learning_rate * direction
        if self.multiply_by_parameter_scale:
            step *= jnp.maximum(_rms(param, leaf.axes), 1e-3)
        if self.momentum is not None:
            step = moments["ema"] = average(state["ema"], step, self.momentum)
        return param - with_decay(step, param, self.weight_decay_rate, leaf.decays), moments

    def _normalized(self, grad: Tensor, state: Any, leaf: Leaf) -> tuple[Tensor, AdafactorState]:
        # eps is added when a moment is used, and is not stored in it. A moment that is still zero
        # can then be recognised, which keeps its derivative from overflowing.
        t = jnp.maximum(leaf.count - self.decay_offset, 1).astype(self.decay_rate.dtype)
        decay = 1 - t**-self.decay_rate
        factors = self._factors(leaf.axes)
        if not factors:
            v = average(state["v"], abs2(grad), decay)
            return over_root(grad, v, self.eps), {"v": v}

        moments: Any = {}
        for slot, axis in factors.items():
            moments[slot] = average(state[slot], abs2(grad).mean(axis), decay)
        row, column = (jnp.expand_dims(moments[slot], axis) for slot, axis in factors.items())
        overall = safe_sqrt(row.mean(factors["v_col"], keepdims=True) + self.eps)
        by_row = over_root(overall, row, self.eps)
        by_column = over_root(jnp.ones_like(column), column, self.eps)
        return grad * by_row * by_column, moments

    def _factors(self, axes: Axes) -> dict[str, int]:
        """The axis that each factor averages over; empty if the layer is not factored."""
        shortest = max(self.min_dim_size_to_factor, 1)
        long = [axis for axis in axes.layer if axes.shape[axis] >= shortest]
        if not self.factored or len(long) < 2:
            return {}
        *_, second, longest = sorted(long, key=lambda axis: axes.shape[axis])
        return {"v_row": longest, "v_col": second}

    def weight_decay_in_force(self) -> Scalar | None:
        return self.weight_decay_rate

    def slot_axes(self, slot: str, leaf: Leaf) -> tuple[int, ...]:
        axes = leaf.axes
        missing = self._factors(axes).get(slot)
        return tuple(axis for axis in range(len(axes.shape)) if axis != missing)


def _rms(x: Tensor, axes: Axes) -> Array:
    size = math.prod(axes.shape[axis] for axis in axes.layer)
    return safe_sqrt(jnp.sum(abs2(x), axes.layer, keepdims=True) / max(size, 1))
