"""A loss that shows its residuals."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .._math import Scalar, abs2, is_inexact, show, total, widened


class LeastSquares(eqx.Module):
    """The sum of the squares of any PyTree of residuals, as a loss for any optimizer.

    `LevenbergMarquardt` needs one, since it works on the residuals themselves. There is no
    factor of a half and no mean: to weigh a term, multiply its residuals by the weight's root.

    Attributes:
        residual_fn: `(params, *args, **kwargs) -> residuals`, real or complex.

    Example:
        ```python
        loss = eqopt.LeastSquares(lambda p, x, y: p["slope"] * x - y)
        assert loss({"slope": 2.0}, jnp.arange(3.0), jnp.ones(3)) == 11
        ```
    """

    residual_fn: Callable[..., PyTree]

    def __check_init__(self) -> None:
        if not callable(self.residual_fn):
            raise TypeError(f"LeastSquares takes a function, not {show(self.residual_fn)}.")

    def __call__(self, params: PyTree, /, *args: Any, **kwargs: Any) -> Scalar:
        residuals = jax.tree.leaves(self.residuals(params, *args, **kwargs))
        return total(jnp.sum(abs2(widened(x))) for x in residuals)

    def residuals(self, params: PyTree, /, *args: Any, **kwargs: Any) -> PyTree:
        """What `residual_fn` returns."""
        residuals = self.residual_fn(params, *args, **kwargs)
        if not any(map(is_inexact, jax.tree.leaves(residuals))):
            raise TypeError(
                f"residual_fn must return floating-point arrays, not {show(residuals)}."
            )
        return residuals
