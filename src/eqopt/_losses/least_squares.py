"""A least-squares loss, which gives solvers access to its residuals."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._math import Scalar, abs2, is_inexact, show, total, widened
from .._math.derivatives import Term


class LeastSquares(eqx.Module):
    """The sum of the squares of any PyTree of residuals, as a loss for any optimizer.

    `LevenbergMarquardt` needs one, since it works on the residuals themselves. There is no
    factor of a half and no mean: to weight a term, multiply its residuals by the square root of the
    weight.

    Attributes:
        residual_fn: `(params, *args, **kwargs) -> residuals`, real or complex.
        has_aux: Whether `residual_fn` returns `(residuals, aux)`. The loss then returns
            `(loss, aux)`.

    Example:
        ```python
        loss = eqopt.LeastSquares(lambda p, x, y: p["slope"] * x - y)
        assert loss({"slope": 2.0}, jnp.arange(3.0), jnp.ones(3)) == 11
        ```
    """

    residual_fn: Callable[..., PyTree]
    _: KW_ONLY
    has_aux: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        if not callable(self.residual_fn):
            raise TypeError(f"LeastSquares takes a function, not {show(self.residual_fn)}.")

    @classmethod
    def pointwise(cls, *fns: Callable[[Any, Any], PyTree]) -> Self:
        """A least-squares loss whose residuals each depend on a single point of the data.

        Call it as `loss(params, *points)`, with one argument for each function. `points[i]` is an
        array, or a tree of arrays, with a row for each point, and `fns[i](params, point)` returns
        the residuals of one row. The Jacobian then costs one reverse pass per point, instead of a
        pass over all points for each parameter. That suits a network with many weights.

        Example:
            ```python
            loss = eqopt.LeastSquares.pointwise(lambda p, point: p["slope"] * point[0] - point[1])
            assert loss({"slope": 2.0}, (jnp.arange(3.0), jnp.ones(3))) == 11
            ```
        """
        if not fns or not all(map(callable, fns)):
            raise TypeError(f"LeastSquares.pointwise takes functions, not {show(fns)}.")
        return cls(_Pointwise(fns))

    def __call__(self, params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        residuals, aux = self._residuals_and_aux(params, *args, **kwargs)
        value = sum_of_squares(residuals)
        return (value, aux) if self.has_aux else value

    def residuals(self, params: PyTree, /, *args: Any, **kwargs: Any) -> PyTree:
        """What `residual_fn` returns, without any `aux`."""
        residuals, _ = self._residuals_and_aux(params, *args, **kwargs)
        return residuals

    def terms(self, *args: Any, **kwargs: Any) -> list[Term]:
        """For a `pointwise` loss, the pairs `(function, points)`. Otherwise an empty list.

        Solvers read these through `Context.residual_terms`, to build the Jacobian point by point.
        """
        if not isinstance(self.residual_fn, _Pointwise):
            return []
        return self.residual_fn.terms(*args, **kwargs)

    def _residuals_and_aux(self, params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        residuals, aux = self.residual_fn(params, *args, **kwargs), None
        if self.has_aux:
            if not isinstance(residuals, tuple | list) or len(residuals) != 2:
                raise TypeError("With has_aux=True, residual_fn must return (residuals, aux).")
            residuals, aux = residuals
        if not any(map(is_inexact, jax.tree.leaves(residuals))):
            raise TypeError(
                f"residual_fn must return floating-point arrays, not {show(residuals)}."
            )
        return residuals, aux


def sum_of_squares(residuals: PyTree) -> Scalar:
    return total(jnp.sum(abs2(widened(x))) for x in jax.tree.leaves(residuals))


class _Pointwise(eqx.Module):
    functions: tuple[Callable[[Any, Any], PyTree], ...]

    def __call__(self, params: PyTree, /, *points: PyTree) -> tuple[PyTree, ...]:
        residuals = []
        for function, rows in self.terms(*points):
            residuals.append(jax.vmap(functools.partial(function, params))(rows))
        return tuple(residuals)

    def terms(self, *points: PyTree) -> list[Term]:
        if len(points) != len(self.functions):
            raise TypeError(
                f"LeastSquares.pointwise has {len(self.functions)} functions, but the loss got "
                f"{len(points)} arguments after the model. Pass the points of each function, and "
                "let the functions close over anything else."
            )
        for position, rows in enumerate(points):
            lengths = {jnp.shape(x)[:1] for x in jax.tree.leaves(rows)}
            if len(lengths) != 1 or () in lengths:
                raise TypeError(
                    f"points[{position}] of a pointwise loss must hold arrays with one row for "
                    f"each point, but their shapes are {jax.tree.map(jnp.shape, rows)}."
                )
        return list(map(Term, self.functions, points))
