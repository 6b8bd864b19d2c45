"""Take the gradient of a loss, and apply it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._math import Named, is_inexact_array, is_traced
from ..._math.row_gradients import Rows, with_row_gradients
from ..._model.libraries import with_sharing
from ..._model.paths import Flat
from ..._model.variables import StateVariables, Variable, is_flax_model, recording_assignments
from ..._protocol.component import AnyComponent, Component, setup_of
from ..._protocol.nesting import having
from .. import sharding
from ..checks import read_model
from . import driver, replicas, sparse
from .inputs import Inputs
from .objective import LossCall, Objective, with_aux
from .phases import StepOptions, loss_scale


class _Gradient(NamedTuple):
    """The loss and its gradient at the start of a step."""

    value: Any
    aux: Any
    grads: Named
    rows: dict[str, Rows]  # the sparse gradients of embedding tables


def descend(
    optimizer: AnyComponent, call: LossCall, params: PyTree, known: tuple[Any, Any] | None
) -> tuple[PyTree, AnyComponent, tuple[Any, Any]]:
    """The new model, the new optimizer, and `(loss, aux)` from before the step.

    `known` is what `eqx.filter_value_and_grad` would return, if the caller has that already.
    """
    layout = setup_of(optimizer).layout
    if layout.shared_state:
        # jax.jit gives each place its own copy of a shared key, and each would draw the same noise.
        params = with_sharing(params, layout.shared_state)
    model, named = read_model(optimizer, params)
    start = {name: jnp.asarray(named[name]) for name in layout.trainable}
    named |= start

    stateful_loss, own_call = None, call
    if is_flax_model(model.structure):
        stateful_loss = _StatefulLoss(call, params)
        own_call = call._replace(loss_fn=stateful_loss, has_aux=True)
    objective = Objective.of(own_call, model, layout, start, loss_scale(optimizer))
    objective = replicas.with_mean_loss(optimizer, objective)

    if known is None:
        value, aux, grads, rows = _take_gradient(optimizer, objective)
    else:
        value, aux, grads, rows = _given_gradient(optimizer, known, call.has_aux)
    if stateful_loss is not None and known is None:
        aux, updated, assigned = aux
        if having(optimizer, "guards"):
            updated = stateful_loss.only_finite(updated)
        model = Flat(stateful_loss.keep(updated, assigned))

    optimizer = sharding.following(optimizer, named)
    options = StepOptions(model.structure, is_scaled=known is None, is_eager=not is_traced(start))
    if driver.needing_objective(optimizer):
        options = options._replace(objective=objective)
        new, optimizer = driver.update(optimizer, Inputs(grads, value), named, options, rows)
    else:
        inputs = Inputs(grads, value if having(optimizer, "value") else None)
        new, optimizer = driver.compiled_update(optimizer, inputs, named, options, rows)
    return layout.write(model, new), optimizer, (value, aux)


def _take_gradient(optimizer: Component, objective: Objective) -> _Gradient:
    start, rows = objective.start, {}
    if having(optimizer, "no_gradient"):
        value, aux = objective.loss(start)
        grads = {name: jnp.zeros_like(x) for name, x in start.items()}
    elif tables := sparse.tables_to_update_by_row(optimizer, start):
        (value, aux), grads, rows = with_row_gradients(objective.raw_value_and_grad, start, tables)
    else:
        (value, aux), grads = objective.raw_value_and_grad(start)
    return _Gradient(value, aux, grads, rows)


def _given_gradient(optimizer: Component, known: tuple[Any, Any], has_aux: bool) -> _Gradient:
    returned, gradient = known
    value, aux = with_aux(returned, has_aux)
    grads = setup_of(optimizer).layout.read_gradients(Flat(gradient))
    mean = replicas.averaged(optimizer, Inputs(grads, value))
    return _Gradient(mean.value, aux, mean.grads, rows={})


class _StatefulLoss:
    """The loss of a Flax NNX model.

    It returns `(loss, (aux, the variables that it updated, the bare arrays that it assigned))`.
    """

    def __init__(self, call: LossCall, model: PyTree):
        self._call = call
        self._model = model
        self._variables = StateVariables((model, call.args, call.kwargs))

    def __call__(self, model: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        def loss(model: PyTree, args: tuple, kwargs: dict) -> tuple[Any, Any]:
            returned, assigned = recording_assignments(self._call.loss_fn)(model, *args, **kwargs)
            return with_aux(returned, self._call.has_aux), assigned

        arguments = model, args, kwargs
        current = self._variables.read(arguments)
        ((value, aux), assigned), updated = self._variables.call_on_copies(loss, arguments, current)
        return value, (aux, updated, assigned)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call.loss_fn, name)  # such as the residuals of a LeastSquares

    def only_finite(self, updated: dict[int, Variable]) -> dict[int, Variable]:
        """Keep old entries in place of NaN and inf, so that a skipped batch ruins no statistics."""

        def if_finite(new: Array, old: Array) -> Array:
            return jnp.where(jnp.isfinite(new), new, old) if is_inexact_array(new) else new

        originals = self._variables.originals
        return {n: jax.tree.map(if_finite, new, originals[n]) for n, new in updated.items()}

    def keep(self, updated: dict[int, Variable], assigned: dict[str, Array]) -> PyTree:
        """Return the updated model, and update the loss's other arguments in place."""
        args, kwargs = self._call.args, self._call.kwargs
        self._variables.update_in_place((args, kwargs), updated)
        latest = [updated.get(number, x) for number, x in enumerate(self._variables.originals)]
        model = Flat(self._model).rebuild(assigned) if assigned else self._model
        model, _, _ = self._variables.write((model, args, kwargs), latest)
        return model
