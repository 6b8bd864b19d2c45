"""The methods of `Context` that give a hook the loss, its derivatives and its residuals."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ..._math import Named, Scalar
from ..._math.derivatives import Term
from ..._model.paths import Flat
from ..._protocol.component import Component, setup_of
from ..._protocol.context import Context
from ..._protocol.nesting import having
from ..._protocol.tags import Need
from .. import weights
from .objective import Objective, averaged_over


class Example(NamedTuple):
    """What `init` was given: the model, and example arguments of the loss."""

    model: Flat
    args: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class LossContext(Context):
    """The base class of `StepContext`. Each method first checks the component's `needs`.

    Attributes:
        component: The component whose hook is running.
        params: The parameters that the hook received.
        loss_value: The loss, if it is known.
        loss_grads: The gradient of that loss, before any transform or wrapper changed it.
        objective: The loss as a function, during `descend`.
        replicas: The named axes over which the loss is averaged.
        example: The model and the arguments that `init` was given, during `init`.
    """

    component: Component
    _: dataclasses.KW_ONLY
    params: Any = None
    loss_value: Scalar | None = None
    loss_grads: Named = dataclasses.field(default_factory=dict)
    objective: Objective | None = None
    replicas: tuple[Hashable, ...] = ()
    example: Example | None = None

    @property
    def value(self) -> Scalar:
        self._require("value", "loss", "residuals")
        assert self.loss_value is not None
        return self.loss_value

    def loss(self, params: Named) -> Scalar:
        return self._objective_for("loss", "residuals").value(params)

    def value_and_grad(
        self, params: Named | None = None, *, known: tuple[Scalar, Named] | None = None
    ) -> tuple[Scalar, Named]:
        objective = self._objective_for("loss", "residuals")
        if params is None:
            return self.value, self.loss_grads
        if known is None:
            return objective.value_and_grad(params)
        return objective.with_derivatives(known, params)

    def hvp(self, vector: Named) -> Named:
        objective = self._objective_for("hvp", "loss")

        def gradient(params: Named) -> Named:
            return objective.value_and_grad(params)[1]

        vector = {name: jnp.asarray(vector[name], x.dtype) for name, x in self.params.items()}
        _, product = jax.jvp(gradient, (self.params,), (vector,))
        return product

    def residuals(self, params: Named) -> PyTree:
        return self._objective_for("residuals").residuals(params)

    def residual_terms(self) -> list[Term]:
        return self._objective_for("residuals").residual_terms()

    def call(self, function: Callable[..., PyTree], params: Named) -> PyTree:
        if self.example is None:
            objective = self._objective_for("loss")
            return averaged_over(self.replicas, objective.on_named(function))(params)
        layout = setup_of(self.component).layout
        model = layout.write(self.example.model, weights.nearest_params(layout, params))
        return function(model, *self.example.args)

    def with_squares(self, residuals: Callable[[Named], PyTree]) -> Self:
        objective = self._objective_for("loss").with_squares(residuals)
        return dataclasses.replace(self, objective=objective)

    @property
    def loss_scale(self) -> Scalar | None:
        return None if self.objective is None else self.objective.scale

    def _require(self, *needs: Need) -> None:
        if not having(self.component, *needs):
            name = type(self.component).__name__
            raise TypeError(f'{name} must declare needs = ("{needs[0]}",).')

    def _objective_for(self, *needs: Need) -> Objective:
        self._require(*needs)
        assert self.objective is not None
        return self.objective
