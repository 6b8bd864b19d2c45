"""The public function `microbatched`."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..._math import divide, is_real, is_whole, show, widened
from ..._model.variables import StateVariables
from ..least_squares import LeastSquares
from .accumulation import accumulate
from .arguments import Arguments, Run
from .noise import check_noise
from .results import joined_aux
from .tracing import Loss, trace


def microbatched(
    loss_fn: Callable[..., Any],
    size: int,
    *,
    in_axes: PyTree[int | None] = 0,
    has_aux: bool = False,
    weight: Callable[..., ArrayLike] | None = None,
) -> Callable[..., Any]:
    """The same loss, evaluated and differentiated `size` examples at a time, to save memory.

    The gradient is accumulated in the loop that computes the value, so there is no second forward
    pass. The main exception is a loss that computes in float16. It runs forward again, since its
    gradient would underflow if it were taken before the loss scale is applied. Sums are kept in at
    least float32.

    Args:
        loss_fn: `(model, *args, **kwargs) -> loss`, which must be a mean over its batch.
        size: The number of examples in a micro-batch. The last one may be shorter.
        in_axes: The batch axis of the arguments after the model, as for `jax.vmap`, with `None`
            for one that all micro-batches share. A single integer applies to keyword arguments too;
            otherwise their axis is 0. Scalars, values that are not arrays and an `eqx.nn.State`
            are always shared. A shared random key is split, so that each micro-batch has its own.
            The state of Flax NNX, such as an `nnx.Rngs`, advances with each micro-batch.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. In `aux`, arrays with a row for each
            example are concatenated, and scalars are averaged like the loss. An `eqx.nn.State` is
            passed on to the next micro-batch, and the last one is returned.
        weight: Takes a micro-batch's arguments, without the model, and returns how much it
            counts, such as its number of tokens. By default that is its number of examples.
            A micro-batch of weight 0 adds nothing, even if its loss is NaN.

    Example:
        ```python
        def mean_error(model, x, y):
            return jnp.mean((jax.vmap(model)(x) - y) ** 2)


        model = eqx.nn.Linear(3, 2, key=jax.random.key(0))
        x, y = jnp.ones((20, 3)), jnp.zeros((20, 2))
        loss = eqopt.microbatched(mean_error, 8)
        model, opt, value = eqopt.Adam(1e-3).init(model).descend(loss, model, x, y)
        ```
    """
    _check_arguments(loss_fn, size, weight)

    @functools.wraps(loss_fn, updated=())
    def microbatched_loss(model: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(functools.partial(loss_fn, model), args, kwargs, in_axes)
        variables = StateVariables((model, args, kwargs))
        loss = Loss(loss_fn, has_aux, model, arguments, variables)
        runs = arguments.cut(int(size))
        shares = _shares(arguments, runs, weight)
        traces = [trace(loss, run) for run in runs]

        def whole_batch() -> Jaxpr:
            (run,) = arguments.cut(arguments.length)
            return trace(loss, run).jaxpr

        if size == 1 and arguments.length > 2:
            _check_nothing_is_broadcast(loss)
        check_noise(traces[0].jaxpr, whole_batch)
        outputs = accumulate(traces, runs, shares, is_weighted=weight is not None)

        last_variables = outputs.extras.states[len(arguments.states) :]
        updated = {number: last_variables[number] for number in traces[0].updated}
        variables.update_in_place((model, args, kwargs), updated)

        value = outputs.value.astype(traces[0].loss_dtype)
        if not has_aux:
            return value
        return value, joined_aux(traces, shares, outputs, loss.outline)

    return microbatched_loss


def _shares(
    arguments: Arguments, runs: list[Run], weight: Callable[..., ArrayLike] | None
) -> list[Float[Array, " count"]]:
    """The weight of each micro-batch of each run, as a fraction of the total."""
    if weight is None:
        return [jnp.full(run.count, run.size / arguments.length, float) for run in runs]

    def weigh(arrays: list[Array]) -> Array:
        found = arguments.call(weight, arrays, arguments.states)
        if not (is_real(found) or is_whole(found)) or jnp.shape(found) != ():
            raise TypeError(
                f"weight must return one number for a micro-batch, not {show(found)}. To count "
                "tokens, return the sum of the mask."
            )
        return widened(found)

    weights = [lax.map(weigh, run.arrays) for run in runs]
    total = jnp.sum(jnp.concatenate(weights))
    return [divide(x, total) for x in weights]


def _check_nothing_is_broadcast(loss: Loss) -> None:
    """One example would broadcast against data that was not cut with it. Two examples cannot."""

    def trace_two_examples() -> None:
        trace(loss, loss.arguments.cut(2)[0])

    try:
        jax.eval_shape(trace_two_examples)
    except (TypeError, ValueError) as error:
        raise TypeError(
            "The loss runs on one example but not on two, so it probably uses data of the whole "
            "batch that microbatched cannot cut, such as labels that it closes over. Pass all of "
            "the batch as arrays after the model."
        ) from error


def _check_arguments(loss_fn: Any, size: Any, weight: Any) -> None:
    if not callable(loss_fn):
        raise TypeError(f"microbatched takes a loss function, not {show(loss_fn)}.")
    if isinstance(loss_fn, LeastSquares):
        raise TypeError(
            "microbatched takes a loss that is a mean over its batch, and a LeastSquares is a "
            "sum. Pass a function that returns the mean of the squared residuals."
        )
    if not isinstance(size, numbers.Integral) or isinstance(size, bool):
        raise TypeError(f"A micro-batch's size must be a positive integer, not {show(size)}.")
    if size < 1:
        raise ValueError(f"A micro-batch's size must be positive, not {size}.")
    if weight is not None and not callable(weight):
        raise TypeError(
            f"weight must be a function of a micro-batch's arguments, not {show(weight)}."
        )
