"""The user's loss as a function of named parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
from jaxtyping import PyTree

from .._math import Named, Scalar, times, widened
from .._model.layout import Layout
from .._model.paths import Flat
from .._state.placement import as_the_caller_sees_it
from .weights import nearest_params, working_grads


@dataclasses.dataclass(frozen=True)
class Objective:
    """Lives for one `descend` and is never cached, since the loss may close over data.

    Its methods take parameters in working precision; any that are left out stay at `start`.
    """

    loss: Callable[[Named], tuple[Any, Any]]  # parameters to (loss, aux)
    residual_fn: Callable[[Named], PyTree] | None
    layout: Layout
    start: Named  # in the model's dtypes
    scale: Scalar | None

    def value(self, params: Named) -> Scalar:
        return widened(self.loss(self._as_stored(params))[0])

    def residuals(self, params: Named) -> PyTree:
        if self.residual_fn is None:
            raise TypeError(
                "This optimizer works on residuals, so the loss must be an "
                "eqopt.LeastSquares(residual_fn)."
            )
        return self.residual_fn(self._as_stored(params))

    def value_and_grad(self, params: Named) -> tuple[Scalar, Named]:
        """The loss, with the gradient as rules take it: wide, conjugated and unscaled."""
        (value, _), grads = self.raw_value_and_grad(self._as_stored(params))
        grads = working_grads(self.layout, grads, self.scale)
        return widened(value), {name: grads[name] for name in params}

    def raw_value_and_grad(self, params: Named) -> tuple[tuple[Any, Any], Named]:
        def scaled(params: Named) -> tuple[Any, tuple[Any, Any]]:
            value, aux = self.loss(params)
            return value if self.scale is None else times(self.scale, widened(value)), (value, aux)

        grads, returned = jax.grad(scaled, has_aux=True)(params)
        return returned, grads

    def traced_once(self) -> Self:
        """Trace the loss here, and replay it wherever it is needed."""
        if isinstance(self.loss, eqx.Module):
            return self
        loss = eqx.filter_closure_convert(lambda x: (self.loss(x)[0], None), self._as_stored({}))
        return dataclasses.replace(self, loss=loss)

    def with_derivatives(self, pair: tuple[Scalar, Named], params: Named) -> tuple[Scalar, Named]:
        """A known value and gradient, with the derivatives of the loss at `params`.

        The loss is evaluated only if somebody differentiates.
        """
        if not isinstance(self.loss, eqx.Module):
            return pair
        return _known_pair(pair, (params, self.loss, self.scale), layout=self.layout)

    def _as_stored(self, params: Named) -> Named:
        return nearest_params(self.layout, self.start | params)


def objective_of(
    loss_fn: Callable[..., Any],
    has_aux: bool,
    call: Callable[[Callable, PyTree], Any],
    model: Flat,
    layout: Layout,
    start: Named,
    scale: Scalar | None,
) -> Objective:
    """`call(function, model)` adds the user's other arguments."""

    def of_named(function: Callable[..., Any]) -> Callable[[Named], Any]:
        return as_the_caller_sees_it(lambda x: call(function, layout.write(model, x)), start)

    def loss(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return with_aux(loss_fn(*args, **kwargs), has_aux)

    residuals = getattr(loss_fn, "residuals", None)
    residual_fn = of_named(residuals) if callable(residuals) else None
    return Objective(of_named(loss), residual_fn, layout, start, scale)


def with_aux(returned: Any, has_aux: bool) -> tuple[Any, Any]:
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if is_pair != has_aux:
        raise TypeError(
            "With has_aux=True the loss must come as a pair, (loss, aux)."
            if has_aux
            else "The loss came as a pair. Pass has_aux=True if that is (loss, aux)."
        )
    return tuple(returned) if has_aux else (returned, None)


@eqx.filter_custom_jvp
def _known_pair(pair: tuple[Scalar, Named], inputs: tuple, *, layout: Layout) -> Any:
    return pair


@_known_pair.def_jvp
def _differentiate_the_loss(primals: tuple, tangents: tuple, *, layout: Layout) -> tuple:
    pair, inputs = primals

    def evaluate(inputs: tuple) -> tuple[Scalar, Named]:
        params, loss, scale = inputs
        value, grads = Objective(loss, None, layout, {}, scale).value_and_grad(params)
        return value.astype(pair[0].dtype), grads

    _, derivative = eqx.filter_jvp(evaluate, (inputs,), tangents[1:])
    return _known_pair(*primals, layout=layout), derivative
