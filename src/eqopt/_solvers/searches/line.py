"""What the line searches share."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool

from ..._base import Context
from ..._math import Count, Named, Scalar, times, widest_real_dtype


class Outcome(NamedTuple):
    """How a search ended. After a failure, `step` is 0 and the rest describes the start."""

    found: Bool[Array, ""]
    trials: Count
    step: Scalar
    value: Scalar
    grads: Named  # empty if the solver does not store them


def search_dtype(value: Scalar, params: Named) -> Any:
    """The dtype of a search's scalars."""
    return widest_real_dtype(x.dtype for x in (value, *params.values()))


@jax.jit
def along(params: Named, step: Scalar, direction: Named) -> Named:
    return {name: x + times(step, direction[name]) for name, x in params.items()}


def differentiable(outcome: Outcome, params: Named, ctx: Context) -> Outcome:
    """`outcome`, with the derivatives that its value and gradient have as functions of `params`.

    A loop has no reverse-mode derivative, so the search itself ran under `stop_gradient`.
    """
    if not outcome.grads:
        return outcome
    value, grads = ctx.value_and_grad(params, known=(outcome.value, outcome.grads))
    return outcome._replace(value=value, grads=grads)
