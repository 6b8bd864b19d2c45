"""The user's loss as a function of named parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
from jaxtyping import PyTree

from ..._devices.placement import as_the_caller_sees_it
from ..._math import Named, Scalar, times, widened
from ..._model.layout import Layout
from ..._model.paths import Flat
from ..weights import nearest_params, working_grads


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
        residual_fn: Takes the same, if the loss is a sum of squares.
        layout: That of the outermost optimizer.
        start: The parameters where the step began, in the model's dtypes.
        scale: The factor on the loss before it is differentiated, if any.
    """

    loss: Callable[[Named], tuple[Any, Any]]
    residual_fn: Callable[[Named], PyTree] | None
    layout: Layout
    start: Named
    scale: Scalar | None

    @classmethod
    def of(
        cls, call: LossCall, model: Flat, layout: Layout, start: Named, scale: Scalar | None
    ) -> Self:
        def on_named(function: Callable[..., Any]) -> Callable[[Named], Any]:
            def call_on_model(params: Named) -> Any:
                return function(layout.write(model, params), *call.args, **call.kwargs)

            return as_the_caller_sees_it(call_on_model, start)

        def loss(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            return with_aux(call.loss_fn(*args, **kwargs), call.has_aux)

        residuals = getattr(call.loss_fn, "residuals", None)
        residual_fn = on_named(residuals) if callable(residuals) else None
        return cls(on_named(loss), residual_fn, layout, start, scale)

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

    def value_and_grad(self, params: Named) -> tuple[Scalar, Named]:
        """The loss, with the gradient as rules take it: wide, conjugated and unscaled."""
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

        grads, returned = jax.grad(scaled, has_aux=True)(params)
        return returned, grads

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


def with_aux(returned: Any, has_aux: bool) -> tuple[Any, Any]:
    """What a loss returned, as `(loss, aux)` whether or not it has any `aux`."""
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if has_aux and not is_pair:
        raise TypeError("With has_aux=True the loss must come as a pair, (loss, aux).")
    if is_pair and not has_aux:
        raise TypeError("The loss came as a pair. Pass has_aux=True if that is (loss, aux).")
    return tuple(returned) if has_aux else (returned, None)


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
