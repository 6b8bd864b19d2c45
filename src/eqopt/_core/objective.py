"""The user's loss as a function of named parameters, and what travels with a gradient."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .annotations import Named, Scalar
from .arrays import working_dtype
from .layout import Layout
from .numerics import times
from .paths import Structure
from .weights import nearest_params, working_grads


@dataclasses.dataclass(frozen=True)
class Objective:
    """Lives for one `descend` and is never cached, since the loss may close over data."""

    loss: Callable[[Named], tuple[Any, Any]]  # parameters to (loss, aux)
    layout: Layout
    scale: Scalar | None

    def value(self, params: Named) -> Scalar:
        """The loss at parameters in working precision."""
        return widened(self.loss(nearest_params(self.layout, params))[0])

    def value_and_grad(self, params: Named) -> tuple[Scalar, Named]:
        """The same, with the gradient as rules take it: wide, conjugated and unscaled."""
        (value, _), grads = self.raw_value_and_grad(nearest_params(self.layout, params))
        return widened(value), working_grads(self.layout, grads, self.scale)

    def raw_value_and_grad(self, params: Named) -> tuple[tuple[Any, Any], Named]:
        def scaled(params: Named) -> tuple[Any, tuple[Any, Any]]:
            value, aux = self.loss(params)
            return value if self.scale is None else times(self.scale, widened(value)), (value, aux)

        grads, returned = jax.grad(scaled, has_aux=True)(params)
        return returned, grads


@dataclasses.dataclass(frozen=True)
class Start:
    """Where a `descend` begins."""

    objective: Objective
    value: Scalar
    grads: Named  # of the loss itself, whatever a wrapper has made of them since


@dataclasses.dataclass(frozen=True)
class Context:
    """What the parts around an optimizer tell it."""

    structure: Structure  # the model's
    rate_scale: Scalar | None = None
    start: Start | None = None  # given if any part has Trait.NEEDS_LOSS

    def scaled_by(self, scale: Scalar) -> "Context":
        scale = scale if self.rate_scale is None else times(self.rate_scale, scale)
        return dataclasses.replace(self, rate_scale=scale)


def widened(value: Any) -> Scalar:
    value = jnp.asarray(value)
    return value.astype(working_dtype(value.dtype))
