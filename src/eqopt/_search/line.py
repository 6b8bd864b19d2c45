"""The loss along a line, as both searches see it."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._core.annotations import Count, Named, Scalar
from .._core.arrays import is_half, is_traced, widest_real_dtype
from .._core.layout import Layout
from .._core.numerics import times
from .._core.objective import Objective, Start
from .._core.rounding import round_with
from .._core.weights import nearest_params


class Outcome(NamedTuple):
    """How a search ended. After a failure the step is 0, and the pair is that of the start."""

    found: Bool[Array, ""]
    trials: Count
    step: Scalar
    value: Scalar
    grads: Named  # empty if nobody asked for them


def search_dtype(value: Scalar, params: Named) -> Any:
    """The dtype of a search's scalars."""
    return widest_real_dtype(x.dtype for x in (value, *params.values()))


@jax.jit
def along(params: Named, step: Scalar, direction: Named) -> Named:
    return {name: x + times(step, direction[name]) for name, x in params.items()}


def difference(xs: Named, ys: Named) -> Named:
    return {name: x - ys[name] for name, x in xs.items()}


def any_nonzero(xs: Named) -> Bool[Array, ""]:
    return functools.reduce(operator.or_, (jnp.any(x != 0) for x in xs.values()), jnp.array(False))


@jax.jit
def differ(xs: Named, ys: Named) -> Bool[Array, ""]:
    return any_nonzero(difference(xs, ys))


def visible(layout: Layout, params: Named) -> Named:
    """Working parameters with only the bits that the model, and so the loss, can hold."""
    dtypes = {name: param.dtype for name, param in layout.trainable.items()}
    return {
        name: round_with(jnp.round, x, dtypes[name]) if is_half(dtypes[name]) else x
        for name, x in params.items()
    }


def kept(layout: Layout, params: Named) -> Named:
    """Round now, so that stochastic rounding cannot move the point that was judged."""
    return params if layout.compensated else visible(layout, params)


def traced_once(start: Start, params: Named, direction: Named) -> Start:
    """Under a transformation, trace the loss here, and replay it wherever it is needed."""
    if not is_traced((start.value, params, direction)):
        return start
    objective = start.objective
    loss = eqx.filter_closure_convert(
        lambda params: (objective.loss(params)[0], None), nearest_params(objective.layout, params)
    )
    return dataclasses.replace(start, objective=dataclasses.replace(objective, loss=loss))


def differentiable(outcome: Outcome, objective: Objective, params: Named) -> Outcome:
    """`outcome`, whose value and gradient get their derivatives as the loss at `params`.

    A loop has no reverse-mode derivative, so searches run behind `stop_gradient`. The loss
    is evaluated here only if somebody differentiates.
    """
    if not outcome.grads or not isinstance(objective.loss, eqx.Module):
        return outcome
    inputs = params, objective.loss, objective.scale
    value, grads = _known_pair((outcome.value, outcome.grads), inputs, layout=objective.layout)
    return outcome._replace(value=value, grads=grads)


@eqx.filter_custom_jvp
def _known_pair(pair: tuple[Scalar, Named], inputs: tuple, *, layout: Layout) -> Any:
    return pair


@_known_pair.def_jvp
def _differentiate_the_loss(primals: tuple, tangents: tuple, *, layout: Layout) -> tuple:
    pair, inputs = primals

    def evaluate(inputs: tuple) -> tuple[Scalar, Named]:
        params, loss, scale = inputs
        value, grads = Objective(loss, layout, scale).value_and_grad(params)
        return value.astype(pair[0].dtype), grads

    return _known_pair(*primals, layout=layout), eqx.filter_jvp(evaluate, (inputs,), tangents[1:])[
        1
    ]
