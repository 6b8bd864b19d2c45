"""Products and factorisations of batches of matrices."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Inexact

Matrices: TypeAlias = Inexact[Array, "batch rows cols"]
Squares: TypeAlias = Inexact[Array, "batch size size"]
Square: TypeAlias = Inexact[Array, "size size"]

PER_MATRIX = (1, 2)
"""The axes to reduce over for one number per matrix of a batch."""


def adjoint(x: Inexact[Array, "*batch rows cols"]) -> Inexact[Array, "*batch cols rows"]:
    return x.conj().mT


def one_by_one(factorise: Callable[..., Any]) -> Callable[..., Any]:
    """Map a function of single matrices over a batch, in a loop even under `vmap`.

    On CPU, a batched factorisation blocks one of XLA's threads while it waits for the
    others. As many at once as there are cores wait for ever (seen with jaxlib 0.10.2).
    """
    return jax.vmap(sequential_vmap(factorise))


def safe_svd(matrix: Inexact[Array, "rows cols"], *, full_matrices: bool) -> tuple[Array, ...]:
    """`jnp.linalg.svd`, but NaN for a matrix that is not finite.

    LAPACK's SVD can loop for ever on an infinity, so it is never given one.
    """
    is_finite = jnp.all(jnp.isfinite(matrix))
    factors = jnp.linalg.svd(jnp.where(is_finite, matrix, 0), full_matrices=full_matrices)
    return tuple(jnp.where(is_finite, factor, jnp.nan) for factor in factors)
