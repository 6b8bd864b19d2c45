"""The user's loss as a function of named parameters."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ..._devices import collectives
from ..._devices.placement import as_the_caller_sees_it
from ..._math import Named, Scalar, abs2, conjugate, times, total, widened
from ..._math.bounds import Bounds
from ..._math.derivatives import NO_REVERSE_MODE, Term, forward_gradient, highest_precision
from ..._math.vector import as_tree, as_vector
from ..._model.layout import Layout
from ..._model.paths import Flat
from ..._protocol.component import Component
from ..._protocol.nesting import having
from ..weights import nearest_params, working_grads

_MOST_IN_FORWARD_MODE = 10_000  # numbers to train, each of which costs a pass


class Advice(NamedTuple):
    """The bounds and units that `minimize` passes to a solver, as the loss's `solver_advice`."""

    bounds: Bounds
    units: Named

    def on_the_current_mesh(self) -> "Advice":
        """A copy that can be used within an update, where Explicit mesh axes have become Auto."""
        mesh = jax.sharding.get_abstract_mesh()

        def moved(x: jax.Array) -> jax.Array:
            if jax.typeof(x).sharding.mesh.explicit_axes in ((), mesh.explicit_axes):
                return x
            return jax.reshard(x, jax.NamedSharding(mesh, jax.P()))

        return jax.tree.map(moved, self)


class LossCall(NamedTuple):
    """The user's `loss_fn`, with all its arguments but the model."""

    loss_fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_aux: bool


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss of one `descend`. It is never cached, since the loss may close over data.

    Its methods take parameters in working precision. Any that are left out stay at `start`.

    Attributes:
        loss: Takes parameters in the model's dtypes, and returns `(loss, aux)`.
        residual_fn: Takes the same, and returns the residuals, if the loss is a sum of squares.
        layout: The layout of the outermost optimizer.
        start: The parameters where the step began, in the model's dtypes.
        scale: The factor by which the loss is multiplied before it is differentiated, if any.
        terms: The same residuals, if the loss can give them point by point.
        bind: Turns a function of the model and the loss's arguments into a function of parameters
            in the model's dtypes.
        advice: The bounds and units that the context passes on to solvers.
    """

    loss: Callable[[Named], tuple[Any, Any]]
    residual_fn: Callable[[Named], PyTree] | None
    layout: Layout
    start: Named
    scale: Scalar | None
    terms: tuple[Term, ...] = ()
    bind: Callable[[Callable[..., Any]], Callable[[Named], Any]] | None = None
    advice: Advice | None = None

    @classmethod
    def of(
        cls, call: LossCall, model: Flat, layout: Layout, start: Named, scale: Scalar | None
    ) -> Self:
        """The objective of a call of `descend`. The arguments are as for the attributes."""

        def of_parameters(function: Callable[[PyTree], Any]) -> Callable[[Named], Any]:
            def call_on_model(params: Named) -> Any:
                return function(layout.write(model, params))

            return as_the_caller_sees_it(call_on_model, start)

        def bind(function: Callable[..., Any]) -> Callable[[Named], Any]:
            return of_parameters(lambda model: function(model, *call.args, **call.kwargs))

        def loss(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            return with_aux(call.loss_fn(*args, **kwargs), call.has_aux)

        residuals = getattr(call.loss_fn, "residuals", None)
        residual_fn = bind(residuals) if callable(residuals) else None

        def of_point(function: Callable[..., Any], params: Named, point: Any) -> Any:
            return of_parameters(lambda model: function(model, point))(params)

        terms = []
        list_terms = getattr(call.loss_fn, "terms", None)
        if residual_fn is not None and list_terms is not None:
            for function, points in list_terms(*call.args, **call.kwargs):
                terms.append(Term(functools.partial(of_point, function), points))
        advice = getattr(call.loss_fn, "solver_advice", None)
        return cls(bind(loss), residual_fn, layout, start, scale, tuple(terms), bind, advice)

    def value(self, params: Named) -> Scalar:
        value, _ = self.loss(self._as_stored(params))
        return widened(value)

    def residuals(self, params: Named) -> PyTree:
        if self.residual_fn is None:
            raise TypeError(
                "This optimizer works on residuals, so the loss must be an "
                "eqopt.LeastSquares(residual_fn)."
            )
        return self.residual_fn(self._as_stored(params))

    def residual_terms(self) -> list[Term]:
        if not self.terms:
            return [Term(lambda params, _: self.residuals(params))]

        def in_working_precision(term: Term) -> Term:
            return term._replace(function=lambda x, point: term.function(self._as_stored(x), point))

        return list(map(in_working_precision, self.terms))

    def on_named(self, function: Callable[..., PyTree]) -> Callable[[Named], PyTree]:
        """Turn a function of the model and the loss's arguments into one of the parameters."""
        assert self.bind is not None
        bound = self.bind(function)
        return lambda params: bound(self._as_stored(params))

    def with_squares(self, residuals: Callable[[Named], PyTree]) -> Self:
        """The objective with further residuals, whose squares are added to the loss."""

        def added(stored: Named, _: None = None) -> PyTree:
            return residuals(jax.tree.map(widened, stored))

        def loss(stored: Named) -> tuple[Scalar, Any]:
            value, aux = self.loss(stored)
            squares = [jnp.sum(abs2(x)) for x in jax.tree.leaves(added(stored))]
            return total([widened(value), *squares]), aux

        def residual_fn(stored: Named) -> PyTree:
            return self.residuals(stored), added(stored)

        terms = (*self.terms, Term(added)) if self.terms else ()
        return dataclasses.replace(self, loss=loss, residual_fn=residual_fn, terms=terms)

    def value_and_grad(self, params: Named) -> tuple[Scalar, Named]:
        """The loss, and its gradient as a rule takes it. See `weights.working_grads`."""
        (value, _), grads = self.raw_value_and_grad(self._as_stored(params))
        grads = working_grads(self.layout, grads, self.scale)
        return widened(value), {name: grads[name] for name in params}

    def raw_value_and_grad(self, params: Named) -> tuple[tuple[Any, Any], Named]:
        """`(loss, aux)`, and the gradient of the scaled loss as `jax.grad` gives it."""

        def scaled(params: Named) -> tuple[Any, tuple[Any, Any]]:
            value, aux = self.loss(params)
            if self.scale is None:
                return value, (value, aux)
            return times(self.scale, widened(value)), (value, aux)

        try:
            grads, returned = jax.grad(scaled, has_aux=True)(params)
        except NO_REVERSE_MODE:
            if sum(map(jnp.size, params.values())) > _MOST_IN_FORWARD_MODE:
                raise
        else:
            return returned, grads
        _, returned = scaled(params)
        slopes = forward_gradient(lambda x: scaled(as_tree(x, params))[0], as_vector(params))
        return returned, jax.tree.map(conjugate, as_tree(slopes, params))

    def traced_once(self) -> Self:
        """Trace the loss here, and replay that trace wherever a search needs the loss."""
        if self._is_traced():
            return self

        def without_aux(params: Named) -> tuple[Any, None]:
            value, _ = self.loss(params)
            return value, None

        loss = eqx.filter_closure_convert(without_aux, self._as_stored({}))
        return dataclasses.replace(self, loss=loss)

    def with_derivatives(self, pair: tuple[Scalar, Named], params: Named) -> tuple[Scalar, Named]:
        """A known value and gradient, with the derivatives of the loss at `params`.

        The loss is evaluated only if somebody differentiates.
        """
        if not self._is_traced():
            return pair
        return _known_pair(pair, (params, self.loss, self.scale), layout=self.layout)

    def _is_traced(self) -> bool:
        return isinstance(self.loss, eqx.Module)

    def _as_stored(self, params: Named) -> Named:
        return nearest_params(self.layout, self.start | params)


def precision_for(optimizer: Component) -> contextlib.AbstractContextManager:
    """Full-precision matrix products for a line search, which compares values of the loss."""
    return highest_precision() if having(optimizer, "searches") else contextlib.nullcontext()


def averaged_over(
    axes: tuple[Hashable, ...], function: Callable[[Named], PyTree]
) -> Callable[[Named], PyTree]:
    """The mean of a function of the parameters over the devices along these named axes."""
    if not axes:
        return function

    def mean(params: Named) -> PyTree:
        replicated = {name: collectives.replicated(x, axes) for name, x in params.items()}
        return jax.tree.map(lambda x: collectives.mean(x, axes), function(replicated))

    return mean


def with_aux(returned: Any, has_aux: bool) -> tuple[Any, Any]:
    """What a loss returned, as `(loss, aux)` whether or not it has any `aux`."""
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if has_aux and not is_pair:
        raise TypeError("With has_aux=True the loss must come as a pair, (loss, aux).")
    if is_pair and not has_aux:
        raise TypeError(
            "The loss came as a pair. Pass has_aux=True if that is (loss, aux). With microbatched, "
            "pass it both there and to the function that takes the gradient."
        )
    if has_aux:
        return tuple(returned)
    return returned, None


@eqx.filter_custom_jvp
def _known_pair(pair: tuple[Scalar, Named], inputs: tuple, *, layout: Layout) -> Any:
    return pair


@_known_pair.def_jvp
def _differentiate_the_loss(primals: tuple, tangents: tuple, *, layout: Layout) -> tuple:
    (known_value, _), inputs = primals

    def evaluate(inputs: tuple) -> tuple[Scalar, Named]:
        params, loss, scale = inputs
        value, grads = Objective(loss, None, layout, {}, scale).value_and_grad(params)
        return value.astype(known_value.dtype), grads

    _, derivative = eqx.filter_jvp(evaluate, (inputs,), tangents[1:])
    return _known_pair(*primals, layout=layout), derivative
