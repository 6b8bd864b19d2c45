"""Products and factorisations of batches of matrices."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Inexact

from .platforms import per_platform

Matrices: TypeAlias = Inexact[Array, "batch rows cols"]
Squares: TypeAlias = Inexact[Array, "batch size size"]
Square: TypeAlias = Inexact[Array, "size size"]

PER_MATRIX = (1, 2)
"""The axes to reduce over for one number per matrix of a batch."""


def adjoint(x: Inexact[Array, "*batch rows cols"]) -> Inexact[Array, "*batch cols rows"]:
    return x.conj().mT


def factorisation(factorise: Callable[..., Any]) -> Callable[..., Any]:
    """Map a function of single matrices over a batch, with its products in full precision.

    An accelerator takes the batch at once. A CPU takes it in a loop, even under `vmap`, to avoid a
    deadlock in jaxlib 0.10.2. There, a batched factorisation blocks one of XLA's threads while it
    waits for the others, so as many such calls at once as there are cores never finish.
    """

    @jax.jit
    def of_one(*arrays: Array) -> Any:
        with jax.default_matmul_precision("highest"):
            return factorise(*arrays)

    def of_batch(*batches: Array) -> Any:
        return per_platform(
            cpu=lambda: jax.vmap(sequential_vmap(of_one))(*batches),
            accelerator=lambda: jax.vmap(of_one)(*batches),
        )

    return of_batch


def safe_svd(matrix: Inexact[Array, "rows cols"], *, full_matrices: bool) -> tuple[Array, ...]:
    """`jnp.linalg.svd`, but NaN for a matrix that is not finite.

    LAPACK's SVD can loop for ever on an infinity, so it is never given one.
    """
    is_finite = jnp.all(jnp.isfinite(matrix))
    factors = jnp.linalg.svd(jnp.where(is_finite, matrix, 0), full_matrices=full_matrices)
    return tuple(jnp.where(is_finite, factor, jnp.nan) for factor in factors)
