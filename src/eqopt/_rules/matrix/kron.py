"""Preconditioned SGD with a Kronecker-factored preconditioner that whitens the momentum."""

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import NotRequired, TypeAlias, TypedDict, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Inexact

from ..._base import AbstractMatrixRule, Hyper, Leaf, OptionalHyper, hyper, option
from ..._math import Count, Scalar, Tensor, abs2, average, debias, divide, norm, with_decay
from ..._math.linalg import PER_MATRIX, Matrices, Squares, adjoint, factorisation
from .kronecker import ACCELERATOR_BATCH_LIMIT, BATCH_LIMIT, batch_axis

# Upper triangular, or else a diagonal that is held as one column.
Factor: TypeAlias = Inexact[Array, "batch size _"]
Factors: TypeAlias = dict[str, Factor]

_DAMPING = 2.0**-11.5  # the root of float32's precision
_LARGEST_RMS = 1.1


class KronState(TypedDict):
    mu: Tensor
    left: Inexact[Array, "batch rows _"]
    right: NotRequired[Inexact[Array, "batch cols _"]]


class Kron(AbstractMatrixRule[KronState]):
    r"""Preconditioned SGD (PSGD): momentum, whitened by triangular factors that it learns.

    $$W \leftarrow W - \eta \left( L^H L \, \hat M \, R^H R + \lambda W \right)$$

    $\hat M$ is the debiased momentum, and the product is scaled down to a root mean square of at
    most 1.1. To fit $L$ it draws Gaussian noise $V$, and likewise for $R$ with the adjoints:

    $$A = L (\hat M + \delta V) R^H, \qquad B = L^{-H} V R^{-1}, \qquad L \leftarrow L -
    \mu \frac{\operatorname{triu}(A A^H - B B^H)}{\|A A^H + B B^H\|_2} L$$

    Biases, norm gains and vectors get one diagonal factor. Convolution kernels and stacked
    layers are read as by `Muon`, whereas psgd-jax gives each axis a factor. `Storage(seed=)`
    seeds $V$.

    Li, [Preconditioned stochastic gradient descent](https://arxiv.org/abs/1512.04202), 2018.
    Li, [Stochastic Hessian fittings with Lie groups](https://arxiv.org/abs/2402.11858), 2024.

    Attributes:
        preconditioner_update_probability: With $p$, the factors are fitted on every
            $\lceil 1 / p \rceil$th update. `None` is psgd-jax's schedule: 1 for 500
            updates, then falling by a factor of $e$ every 1,000 updates, down to 0.03.
        max_size_triangular: A side of the matrix that is longer than this gets a diagonal factor.
        preconditioner_lr: $\mu$.
        preconditioner_init_scale: The product of the factors starts at this times the identity.
        eps: $\delta = \epsilon + 3.5 \cdot 10^{-4} \operatorname{mean} |\hat M|$. psgd-jax has
            no $\epsilon$, so its factors grow without limit where gradients vanish.
        no_decay: A selector for the parameters that are exempt from `weight_decay`, $\lambda$.
        outputs_last: As for `Muon`.

    Example:
        ```python
        opt = eqopt.Kron(1e-3).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = hyper(1e-3, at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    preconditioner_update_probability: OptionalHyper = hyper(None, above=0, at_most=1)
    max_size_triangular: int = option(8192, at_least=0)
    preconditioner_lr: Hyper = hyper(0.1, at_least=0, below=1)
    preconditioner_init_scale: Hyper = hyper(1.0, above=0, initial=True)
    eps: Hyper = hyper(1e-9, at_least=0)

    exact_slots = ("mu", "left", "right")
    traits = ("whitens", "squares")
    batch_limit = BATCH_LIMIT
    accelerator_batch_limit = ACCELERATOR_BATCH_LIMIT
    takes_vectors = True

    def init_matrices(self, param: Tensor, leaf: Leaf) -> KronState:
        batch, rows, cols = leaf.axes.matrix_shape
        scale = self.preconditioner_init_scale ** (0.5 if leaf.axes.inputs else 1)

        def identity(size: int) -> Factor:
            is_triangular = leaf.axes.inputs and size <= self.max_size_triangular
            one = jnp.eye(size) if is_triangular else jnp.ones((size, 1))
            return jnp.tile(scale * one.astype(param.dtype), (batch, 1, 1))

        state: KronState = {"mu": jnp.zeros_like(param), "left": identity(rows)}
        if leaf.axes.inputs:
            state["right"] = identity(cols)
        return state

    def step_matrices(
        self, grad: Tensor, param: Tensor, state: KronState, leaf: Leaf
    ) -> tuple[Tensor, KronState]:
        mu = average(state["mu"], grad, self.b1)
        x = leaf.axes.to_matrices(debias(self.b1, leaf.count) * mu)
        factors = {side: state[side] for side in ("left", "right") if side in state}
        fitted = functools.partial(self._fitted, x, leaf.key)
        factors = lax.cond(self._is_due(leaf.count), fitted, lambda same: same, factors)

        x = _on_both_sides(lambda q, x: _times(q, _times(q, x), adjoined=True), factors, x)
        x /= jnp.maximum(1, norm(x, PER_MATRIX) / (_LARGEST_RMS * math.sqrt(x[0].size)))
        direction = with_decay(leaf.axes.from_matrices(x), param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * direction, cast(KronState, {**factors, "mu": mu})

    def _is_due(self, count: Count) -> Array:
        chance = self.preconditioner_update_probability
        if chance is None:
            chance = jnp.clip(jnp.exp((500 - count.astype(self.b1.dtype)) / 1000), 0.03, 1)
        period = jnp.ceil(1 / chance - 1e-4)  # less a little, in case 1 / chance is rounded up
        return count % period.astype(count.dtype) == 0

    @jax.default_matmul_precision("highest")
    def _fitted(self, x: Matrices, key: Array, factors: Factors) -> Factors:
        noise = jax.random.normal(key, x.shape, x.dtype)
        damping = self.eps + _DAMPING * jnp.mean(abs(x), PER_MATRIX, keepdims=True)
        a = _on_both_sides(_times, factors, x + damping * noise)
        b = _on_both_sides(_solved, factors, noise)
        # A common factor cancels in the update. This one keeps the squares finite.
        size = norm(a, PER_MATRIX) + norm(b, PER_MATRIX)
        a, b = a / size, b / size
        left = _descended(factors["left"], a, b, self.preconditioner_lr)
        if "right" not in factors:
            return {"left": left}
        right = _descended(factors["right"], adjoint(a), adjoint(b), self.preconditioner_lr)
        # Only their product matters, so balance their sizes before they drift out of range.
        ratio = lax.stop_gradient(jnp.sqrt(norm(left, PER_MATRIX) / norm(right, PER_MATRIX)))
        return {"left": left / ratio, "right": right * ratio}

    def slot_axes(self, slot: str, leaf: Leaf) -> tuple[int | None, ...] | None:
        return None if slot == "mu" else (batch_axis(self.axes_of(leaf)), None, None)


def _is_diagonal(q: Factor) -> bool:
    return q.shape[2] == 1


def _on_both_sides(
    act: Callable[[Factor, Matrices], Matrices], factors: Factors, x: Matrices
) -> Matrices:
    """Apply `act` to the columns of `x` with the left factor, and to its rows with the right."""
    x = act(factors["left"], x)
    if "right" not in factors:
        return x
    return adjoint(act(factors["right"], adjoint(x)))


def _times(q: Factor, x: Matrices, adjoined: bool = False) -> Matrices:
    """`q @ x`, or with `adjoined`, `q^H @ x`."""
    if _is_diagonal(q):
        return q * x
    return (adjoint(q) if adjoined else q) @ x


def _solved(q: Factor, x: Matrices) -> Matrices:
    """`inv(q^H) @ x`. `factorisation` has no reverse derivative, so this declares one."""
    if _is_diagonal(q):
        return x / q

    def solve(q: Squares, y: Matrices, trans: str) -> Matrices:
        return factorisation(lambda q, y: solve_triangular(q, y, trans))(q, y)

    return lax.custom_linear_solve(
        lambda y: adjoint(q) @ y,
        x,
        lambda _, y: solve(q, y, "C"),
        lambda _, y: solve(q.conj(), y, "N"),
    )


def _descended(q: Factor, a: Matrices, b: Matrices, step_size: Scalar) -> Factor:
    """One step of fitting the factor `q`, as in the formula of `Kron`."""
    if _is_diagonal(q):
        aa, bb = (jnp.sum(abs2(x), 2, keepdims=True) for x in (a, b))
        return q - step_size * (aa - bb) / jnp.max(aa + bb, 1, keepdims=True) * q
    aa, bb = a @ adjoint(a), b @ adjoint(b)
    return q - step_size * jnp.triu(aa - bb) / _spectral_norm(aa + bb) @ q


def _spectral_norm(x: Squares) -> Inexact[Array, "batch 1 1"]:
    """A lower bound for Hermitian matrices: two power iterations from the longest column."""
    longest = jnp.argmax(jnp.sum(abs2(x), 1, keepdims=True), 2, keepdims=True)
    vector = jnp.take_along_axis(x, longest, 2)
    for _ in range(2):
        vector = x @ divide(vector, norm(vector, PER_MATRIX))
    return norm(vector, PER_MATRIX)
