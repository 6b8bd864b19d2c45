"""Run the micro-batches in a loop, and accumulate the gradient in that same loop.

Reverse mode through a plain `scan` would store the activations of every micro-batch. So the
derivative is defined as the inner product of the tangents with a gradient that the loop has summed.
That is linear in the tangents, so JAX can transpose it, and it can be differentiated again.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import eval_jaxpr
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, PyTree

from ..._math import Scalar, Tree, is_inexact_array, times, total, widened
from .arguments import Run
from .loss_jaxpr import LossJaxpr
from .tracing import LossOutputs, Trace


class _Microbatch(NamedTuple):
    """One micro-batch, or a run of them along a first axis."""

    arrays: list[Array]
    share: Float[Array, "*count"]  # its fraction of the whole loss
    has_weight: Bool[Array, "*count"] | None  # whether `share` is not 0, if `weight` is given


class _Shared(NamedTuple):
    """What all micro-batches get."""

    constants: list[Array]
    first_states: list


class _Inputs(NamedTuple):
    """All that the loss depends on. The same structure also holds its gradients, and masks."""

    shared: _Shared
    runs: list[_Microbatch]


class _Extras(NamedTuple):
    """The results besides the value of the loss."""

    aux: list[list[Array]]  # for each run, the arrays of its micro-batches, stacked
    states: list


class Outputs(NamedTuple):
    value: Scalar
    extras: _Extras


class _Carry(NamedTuple):
    is_first: Bool[Array, ""]
    states: list
    gradient: Any  # the sum so far, for those shared arrays that are differentiated


def accumulate(
    traces: list[Trace], runs: list[Run], shares: list[Array], is_weighted: bool
) -> Outputs:
    """The weighted mean of the loss over all micro-batches, with their `aux` and last states."""
    # An array that both traces use is passed once, so that its gradient has one sum.
    constants = {id(x): x for trace in traces for x in trace.shared}
    position = {key: i for i, key in enumerate(constants)}
    jaxprs = []
    for trace in traces:
        positions = [position[id(x)] for x in trace.shared]
        jaxprs.append(LossJaxpr(trace.jaxpr, positions, jax.tree.structure(trace.outline)))
    microbatches = [
        _Microbatch(run.arrays, share, share != 0 if is_weighted else None)
        for run, share in zip(runs, shares, strict=True)
    ]
    inputs = _Inputs(_Shared(list(constants.values()), traces[0].states), microbatches)
    return jax.jit(functools.partial(_accumulate, jaxprs))(inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _accumulate(jaxprs: list[LossJaxpr], inputs: _Inputs) -> Outputs:
    return _loop(jaxprs, inputs, _nothing_of(inputs))[0]


@functools.partial(_accumulate.defjvp, symbolic_zeros=True)
def _differentiate(jaxprs: list[LossJaxpr], primals: tuple, tangents: tuple) -> tuple:
    (inputs,), (tangent,) = primals, tangents
    varies = jax.tree.map(_is_nonzero, tangent)
    tangent = eqx.filter(tangent, varies)

    if not _can_accumulate(jaxprs, eqx.filter(inputs, varies)):
        return _jvp_of_loop(jaxprs, inputs, varies, tangent)
    try:
        outputs, gradient = _loop(jaxprs, inputs, varies)
    except ValueError:  # the loss has only forward mode, as it does with a `while_loop`
        return _jvp_of_loop(jaxprs, inputs, varies, tangent)

    products = jax.tree.map(lambda g, t: jnp.sum((g * t.astype(g.dtype)).real), gradient, tangent)
    of_value = total(jax.tree.leaves(products)).astype(outputs.value.dtype)
    of_extras = jax.tree.map(_zero_tangent, outputs.extras)
    if any(map(is_inexact_array, jax.tree.leaves(outputs.extras))):

        @jax.checkpoint  # so that it costs nothing, unless `aux` itself is differentiated
        def of_floats(tangent: _Inputs) -> _Extras:
            _, derivative = _jvp_of_loop([x.silenced() for x in jaxprs], inputs, varies, tangent)
            return eqx.filter(derivative.extras, is_inexact_array)

        of_extras = eqx.combine(of_floats(tangent), of_extras)
    return outputs, Outputs(of_value, of_extras)


def _jvp_of_loop(
    jaxprs: list[LossJaxpr], inputs: _Inputs, varies: _Inputs, tangent: _Inputs
) -> tuple[Outputs, Outputs]:
    """JAX's own derivative of the loop. In reverse mode, each micro-batch runs forward again."""

    def loop(wide: _Inputs) -> Outputs:
        return _loop(jaxprs, eqx.combine(wide, inputs), _nothing_of(inputs), like=inputs)[0]

    # JAX sums the gradient of a loop's constant in that constant's dtype.
    wide, wide_tangent = jax.tree.map(widened, (eqx.filter(inputs, varies), tangent))
    return jax.jvp(loop, (wide,), (wide_tangent,))


def _loop(
    jaxprs: list[LossJaxpr], inputs: _Inputs, wanted: _Inputs, like: _Inputs | None = None
) -> tuple[Outputs, _Inputs]:
    """The outputs, and the gradient of the `wanted` inputs, with `None` for the others.

    The loss gets each input in the dtype that it has in `like`.
    """
    like = like or inputs
    zeros = jax.tree.map(
        lambda x: jnp.zeros_like(widened(x)), eqx.filter(inputs.shared, wanted.shared)
    )
    carry = _Carry(jnp.array(True), lax.stop_gradient(like.shared.first_states), zeros)
    values, aux, gradients = [], [], []
    for i, loss_jaxpr in enumerate(jaxprs):
        loss = functools.partial(_share_of_loss, loss_jaxpr, _dtypes((like.shared, like.runs[i])))
        step = functools.partial(_step, loss, inputs.shared, (wanted.shared, wanted.runs[i]))
        step = jax.checkpoint(step, prevent_cse=False)
        carry, (own_values, own_aux, own_gradient) = lax.scan(step, carry, inputs.runs[i])
        values.append(jnp.sum(own_values))
        aux.append(own_aux)
        gradients.append(own_gradient)
    return Outputs(total(values), _Extras(aux, carry.states)), _Inputs(carry.gradient, gradients)


def _step(
    loss: Callable[..., tuple[Scalar, LossOutputs]],
    shared: _Shared,
    wanted: tuple[_Shared, _Microbatch],
    carry: _Carry,
    microbatch: _Microbatch,
) -> tuple[_Carry, tuple]:
    def of_wanted(variables: tuple) -> tuple[Scalar, LossOutputs]:
        return loss(carry, *eqx.combine(variables, (shared, microbatch)))

    variables = eqx.filter((shared, microbatch), wanted)
    if jax.tree.leaves(variables):
        (value, returned), gradient = jax.value_and_grad(of_wanted, has_aux=True)(variables)
    else:
        (value, returned), gradient = of_wanted(variables), variables
    of_shared, of_microbatch = jax.tree.map(widened, gradient)
    summed = jax.tree.map(jnp.add, carry.gradient, of_shared)
    return _Carry(jnp.array(False), returned.states, summed), (value, returned.aux, of_microbatch)


def _share_of_loss(
    loss_jaxpr: LossJaxpr, dtypes: PyTree, carry: _Carry, shared: _Shared, microbatch: _Microbatch
) -> tuple[Scalar, LossOutputs]:
    has_weight = microbatch.has_weight

    def prepared(x: Array, dtype: Any) -> Array:
        if not is_inexact_array(x):
            return x
        if has_weight is not None and _varying(jax.typeof(has_weight)) <= _varying(jax.typeof(x)):
            # The derivatives of a micro-batch of weight 0 may be NaN, so they are cut off here.
            x = jnp.where(has_weight, x, lax.stop_gradient(x))
        return x if x.dtype == dtype else x.astype(dtype)

    shared, microbatch = jax.tree.map(prepared, (shared, microbatch), dtypes)
    # As in a loop written by hand, no derivative passes from one micro-batch to the next.
    choose = functools.partial(jnp.where, carry.is_first)
    states = jax.tree.map(choose, shared.first_states, lax.stop_gradient(carry.states))

    constants = [shared.constants[i] for i in loss_jaxpr.constants]
    leaves = eval_jaxpr(loss_jaxpr.jaxpr, constants, *jax.tree.leaves((microbatch.arrays, states)))
    returned = loss_jaxpr.structure.unflatten(leaves)
    loss = returned.loss if has_weight is None else jnp.where(has_weight, returned.loss, 0)
    return times(microbatch.share, widened(loss)), returned


def _can_accumulate(jaxprs: list[LossJaxpr], variables: _Inputs) -> bool:
    """Whether the loop can sum the gradient, before the cotangent of the loss is known."""
    arrays = jax.tree.leaves(variables)
    # In float16 it could underflow, unless the loss scale comes first.
    if any(x.dtype == jnp.float16 for x in arrays) or any(x.uses_float16() for x in jaxprs):
        return False
    # Across devices it would mix the gradients of losses whose cotangents may differ.
    loss = jaxprs[0].jaxpr.outvars[0].aval
    is_own = all(_varying(jax.typeof(x)) == _varying(loss) for x in arrays)
    return is_own and not any(x.has_collectives() for x in jaxprs)


def _varying(aval: Any) -> frozenset:
    """The axes of a `shard_map` along which it differs between devices."""
    return aval.manual_axis_type.varying


def _is_nonzero(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and is_inexact_array(tangent)


def _zero_tangent(x: Array) -> Any:
    return None if is_inexact_array(x) else np.zeros(x.shape, jax.dtypes.float0)


def _dtypes(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.typeof(x).dtype, tree)


def _nothing_of(tree: Tree) -> Tree:
    return jax.tree.map(lambda _: False, tree)
