"""A user's loss, traced so that every array that it closes over becomes a leaf of a PyTree."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ..._engine.step.objective import with_aux
from ..._losses.least_squares import sum_of_squares
from ..._math import Named, Scalar, dtype_of, is_real, show
from ..._math.derivatives import Term
from ..._math.program import Program


class UserLoss(NamedTuple):
    """The loss as the user gave it. `as_model` builds its first argument from named parameters."""

    loss_fn: Any
    args: Sequence[Any]
    has_aux: bool
    as_model: Callable[[Named], PyTree]


def as_arguments(args: Any) -> Sequence[Any]:
    """As in SciPy, a single argument need not be wrapped in a tuple."""
    return args if isinstance(args, tuple | list) else (args,)


def returns_aux(loss_fn: Any) -> bool:
    """Whether the loss says itself that it returns `(loss, aux)`, as a `LeastSquares` can."""
    return getattr(loss_fn, "has_aux", False) is True


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedLoss:
    """The loss as a function of the trainable parameters by name.

    Attributes:
        scalar: The traced loss, or `None` if it is the sum of the squares of `terms`.
        terms: The residuals of a least-squares loss. The function of each term is a `Program`.
    """

    scalar: Program | None
    terms: tuple[Term, ...]

    @classmethod
    def of_value(cls, loss: UserLoss, start: Named) -> Self:
        def value(params: Named) -> Scalar:
            value, _ = with_aux(loss.loss_fn(loss.as_model(params), *loss.args), loss.has_aux)
            if not is_real(value) or jnp.shape(value):
                raise TypeError(
                    f"The loss must be a real scalar, not {show(value)}. For residuals, pass "
                    "eqopt.LeastSquares(residual_fn)."
                )
            return value

        return cls(Program.trace(value, start), ())

    @classmethod
    def of_residuals(cls, loss: UserLoss, start: Named) -> Self:
        def all_residuals(model: PyTree, _: None) -> PyTree:
            return loss.loss_fn.residuals(model, *loss.args)

        def traced(term: Term) -> Term:
            def function(params: Named, point: Any) -> list:
                return jax.tree.leaves(term.function(loss.as_model(params), point))

            point = jax.tree.map(_shape_of_a_row, term.points)
            return Term(Program.trace(function, start, point), term.points)

        terms = loss.loss_fn.terms(*loss.args) if hasattr(loss.loss_fn, "terms") else []
        if not terms:
            terms = [Term(all_residuals)]
        return cls(None, tuple(map(traced, terms)))

    def __call__(self, params: Named) -> Scalar:
        if self.scalar is not None:
            return self.scalar(params)
        return sum_of_squares(self.residuals(params))

    def residuals(self, params: Named) -> PyTree:
        residuals = []
        for function, points in self.terms:
            if points is not None:
                function = jax.vmap(function, in_axes=(None, 0))
            residuals.append(function(params, points))
        return residuals


def _shape_of_a_row(rows: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(rows)[1:], dtype_of(rows))
