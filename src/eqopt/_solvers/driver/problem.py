"""A loss and its constraints, with everything that they close over as leaves."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jaxtyping import Array

from ..._base import AbstractOptimizer
from ..._engine.step import replicas
from ..._engine.step.context import StepContext
from ..._engine.step.objective import Objective
from ..._engine.weights import nearest_params
from ..._losses.least_squares import LeastSquares
from ..._math import Named, Scalar, difference, divide, is_real, show, sign, widened
from ..._math.bounds import Bounds, free_gradient, widest
from ..._model.paths import Structure
from ..._protocol.component import setup_of
from ..._protocol.nesting import having
from ..._protocol.tags import Tag


class Point(NamedTuple):
    params: Named
    value: Scalar
    grads: Named


class Problem(eqx.Module):
    """Its methods take the trainable parameters by name."""

    constants: list
    opt: AbstractOptimizer  # for its layout and its constraints
    jaxpr: Any = eqx.field(static=True)
    structure: Structure = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        opt: AbstractOptimizer,
        loss_fn: Any,
        call: Callable,
        start: Named,
        structure: Structure,
    ) -> Self:
        """Trace the loss, once. `call(function, named)` adds the rest of its arguments."""

        def loss(params: Named) -> Scalar:
            if not is_real(value := call(loss_fn, params)) or jnp.shape(value):
                raise TypeError(
                    f"The loss must be a real scalar, not {show(value)}. For residuals, pass "
                    "eqopt.LeastSquares(residual_fn)."
                )
            return value

        def residuals(params: Named) -> Any:
            return call(loss_fn.residuals, params)

        if (needy := having(opt, "residuals")) and not hasattr(loss_fn, "residuals"):
            raise TypeError(
                f"{type(needy[0]).__name__} works on residuals, so the loss must be an "
                "eqopt.LeastSquares(residual_fn)."
            )
        traced = jax.make_jaxpr(residuals if needy else loss)(start)
        return cls(list(traced.consts), opt, traced.jaxpr, structure)

    def has(self, *tags: Tag) -> bool:
        return bool(having(self.opt, *tags))

    def loss_fn(self, read: Callable[[Any], Named]) -> Callable[[Any], Scalar]:
        """The loss for `descend`, as a function of whatever `read` takes."""

        def outputs(params: Any) -> list:
            return eval_jaxpr(self.jaxpr, self.constants, *jax.tree.leaves(read(params)))

        return LeastSquares(outputs) if self.has("residuals") else lambda x: outputs(x)[0]

    def value(self, params: Named) -> Scalar:
        return self._objective().value(params)

    def value_and_grad(self, params: Named) -> tuple[Scalar, Named]:
        return self._objective().value_and_grad(params)

    def constrained(self, params: Named) -> Named:
        params = jax.tree.map(widened, params)
        return StepContext(self.opt, self.opt.count, self.structure).constrain(self.opt, params)

    def stored(self, params: Named) -> Named:
        return nearest_params(setup_of(self.opt).layout, params)

    def bounds(self, params: Named) -> Bounds | None:
        """`None` if there are other constraints than boxes."""
        constraints = having(self.opt, "constrains")
        if not all(component.constrains_to_box() for component in constraints):
            return None
        if not constraints:
            return {}
        lower, upper = map(self.constrained, widest(params))
        return {name: (lower[name], upper[name]) for name in params}

    def pressed(self, point: Point) -> Named:
        """The parameters, on any bound that is downhill and within their rounding."""

        def nudged(x: Array, grad: Array) -> Array:
            unseen = jnp.minimum(divide(abs(point.value).astype(abs(x).dtype), abs(grad)), 1)
            return x - (4 * jnp.finfo(x.dtype).eps * (abs(x) + unseen)).astype(x.dtype) * sign(grad)

        return self.constrained(
            jax.tree.map(nudged, jax.tree.map(widened, point.params), point.grads)
        )

    def unbalanced(self, point: Point) -> Named:
        """The part of the gradient that no constraint holds back, which is zero at a minimum."""
        params = jax.tree.map(widened, point.params)
        if (bounds := self.bounds(params)) is None:
            return difference(params, self.constrained(difference(params, point.grads)))
        return free_gradient(point.grads, self.pressed(point), bounds) if bounds else point.grads

    def _objective(self) -> Objective:
        loss = self.loss_fn(lambda params: params)
        objective = Objective(lambda x: (loss(x), None), None, setup_of(self.opt).layout, {}, None)
        return replicas.with_mean_loss(self.opt, objective)
