"""The covariance of the parameters at a minimum, and the standard errors that follow from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ...._math import Count, Flag, Scalar, divide, norm, safe_sqrt
from ...._math.derivatives import VectorFunction, has_forward_mode, probe
from ...._math.vector import Matrix, Vector, column_norms, matrix_of
from ...searches.svd import svd
from ..curvature import diagonalised


class Covariance(NamedTuple):
    """A covariance matrix, stored as a square root so that strong correlations keep their digits.

    The matrix is `R @ R.T`, where `R = scale * units[:, None] * root`.

    Attributes:
        root: The square root for the parameters divided by `units`. It leaves out the directions
            that the data cannot determine.
        null_space: Those directions, as columns of length 1. All other columns are zero.
        units: For each parameter, a change that affects the loss about as much as for the others.
        is_at_bound: The parameters that are at a bound, which are treated as fixed.
        scale: A factor on all standard errors.
    """

    root: Matrix
    null_space: Matrix
    units: Vector
    is_at_bound: Bool[Array, " n"]
    scale: Scalar | float = 1.0

    def scaled_by_scatter(self, residual_norm: Scalar, dof: Count) -> "Covariance":
        """Estimate the noise of the data from the residuals. With `dof` of 0, errors become inf."""
        scatter = residual_norm / jnp.sqrt(jnp.maximum(dof, 1).astype(residual_norm.dtype))
        return self._replace(scale=jnp.where(dof > 0, scatter, jnp.inf))

    def nan_unless(self, is_minimum: Flag) -> "Covariance":
        """Make everything NaN away from a minimum, where the curvature does not give the errors."""
        return self._replace(
            root=self.root * jnp.where(is_minimum, 1, jnp.nan),
            null_space=jnp.where(is_minimum, self.null_space, 0),
            scale=jnp.where(is_minimum, self.scale, jnp.nan),
        )

    @property
    def rank(self) -> Count:
        """The number of directions that the data determine."""
        return jnp.sum(jnp.all(self.null_space == 0, axis=0), dtype=jnp.int32)

    @property
    def is_undetermined(self) -> Bool[Array, " n"]:
        return (_is_significant(self.null_space) | jnp.isinf(self.scale)) & ~self.is_at_bound

    @property
    def stderr(self) -> Vector:
        stderr = self.scale * self.units * _row_norms(self.root)
        stderr = jnp.where(self.is_undetermined, jnp.inf, stderr)
        return jnp.where(self.is_at_bound, jnp.nan, stderr)

    @property
    def matrix(self) -> Matrix:
        root = self.scale * self.units[:, None] * self.root
        matrix = self._nan_where_undefined(root @ root.T)
        return jnp.where(jnp.diag(self.is_undetermined), jnp.inf, matrix)

    @property
    def correlation(self) -> Matrix:
        directions = divide(self.root, _row_norms(self.root)[:, None])
        return self._nan_where_undefined(directions @ directions.T)

    def propagated(self, jacobian: Matrix) -> Vector:
        """The standard errors of functions of the parameters, whose gradients are the rows."""
        jacobian = jnp.where(self.is_at_bound[None], 0, jacobian * self.units[None])
        stderr = self.scale * norm(jacobian @ self.root, [1])[:, 0]
        return jnp.where(self._depends_on_null_space(jacobian), jnp.inf, stderr)

    def _depends_on_null_space(self, jacobian: Matrix) -> Bool[Array, " m"]:
        scaled = lax.stop_gradient(jacobian)
        scaled = divide(scaled, jnp.max(abs(scaled), axis=1, keepdims=True))
        return _is_significant(scaled @ self.null_space)

    def _nan_where_undefined(self, matrix: Matrix) -> Matrix:
        has_no_error = self.is_at_bound | self.is_undetermined
        return jnp.where(has_no_error[:, None] | has_no_error[None], jnp.nan, matrix)


def _row_norms(matrix: Matrix) -> Vector:
    return safe_sqrt(jnp.sum(matrix**2, axis=1))


def _is_significant(overlaps: Matrix) -> Bool[Array, " m"]:
    """Whether a row overlaps the null space by more than the rounding error of that space."""
    return jnp.max(abs(overlaps), axis=1) > jnp.finfo(overlaps.dtype).eps ** (1 / 3)


def covariance_from_jacobian(jacobian: Matrix, is_at_bound: Bool[Array, " n"]) -> Covariance:
    """`(J'J)^-1`, from the SVD of `J` with scaled columns. Forming `J'J` loses half the digits."""
    rows, columns = jacobian.shape
    jacobian = jnp.where(is_at_bound[None], 0, jacobian)
    constant = lax.stop_gradient(jacobian)
    norms = column_norms(constant)
    units = divide(1, norms, otherwise=1)
    is_finite = jnp.isfinite(jnp.sum(norms + units))
    scaled = jnp.where(is_finite, constant * units[None], 0)
    missing_rows = max(columns - rows, 0)  # a thin SVD of a wide matrix would omit its null space
    _, values, right = svd(jnp.pad(scaled, [(0, missing_rows), (0, 0)]))
    values = jnp.where(is_finite, values, jnp.nan)

    rounding_error = (8 + rows**0.5 / 2) * jnp.finfo(values.dtype).eps * jnp.max(values)
    is_null = values <= rounding_error
    root = right.T * jnp.where(is_null, 0, 1 / values)[None]
    root = _with_derivative(root, jacobian * units[None])
    null_space = jnp.where(is_null[None], right.T, 0)
    return Covariance(root, null_space, units, is_at_bound)


@jax.custom_jvp
def _with_derivative(root: Matrix, jacobian: Matrix) -> Matrix:
    """`root` as a function of `jacobian`. An SVD's derivative is NaN at equal singular values."""
    return root


@_with_derivative.defjvp
def _differentiate_root(primals: tuple, tangents: tuple) -> tuple[Matrix, Matrix]:
    _, jacobian = primals
    _, jacobian_tangent = tangents
    root = _with_derivative(*primals)
    return root, -root @ ((jacobian @ root).T @ (jacobian_tangent @ root))


def covariance_from_hessian(gradient_at: VectorFunction, x: Vector) -> Covariance:
    """The inverse of the Hessian at `x`. It is NaN if the Hessian is indefinite."""
    eps = jnp.finfo(x.dtype).eps
    gradient, hessian = _with_hessian(gradient_at, x)
    found = diagonalised(lambda v: lax.stop_gradient(hessian(v)), lax.stop_gradient(x))
    is_unused = found.units == 0  # the loss does not depend on such a parameter
    units = jnp.where(is_unused, 1, found.units)
    lengths = norm(found.directions / units[:, None], [0])[0]

    # If `x` is just beside a curved valley of equal minima, the valley seems to have a slight
    # curvature. Unlike a true one, that changes completely within the imprecision of `x`.
    is_slight = abs(found.values) <= eps**0.5 * lengths**2
    # These are the components of Newton's step across the valley.
    lengths_across = jnp.where(is_slight, 0, divide(gradient @ found.directions, found.values))
    # Go 16 times as far, and at least a few bits. A spurious curvature then changes about 16-fold.
    nearby = x - 16 * found.directions @ lengths_across + 2 * eps * x * probe(0, x)
    _, nearby_hessian = _with_hessian(gradient_at, nearby)
    products = matrix_of(lambda v: nearby_hessian(found.directions @ v), x)
    nearby_values = jnp.sum(found.directions * products, axis=0)
    is_unstable = abs(nearby_values - found.values) > 4 * abs(found.values)
    is_spurious = is_unstable | (found.values < 0)
    is_null = (abs(found.values) <= found.noise) | (is_slight & is_spurious)

    # This matrix is diagonal already. Factorising it again gives the result its derivative.
    directions = jnp.where(is_null[None], 0, found.directions)
    curvature = directions.T @ matrix_of(lambda v: hessian(directions @ v), x)
    factor = jnp.linalg.cholesky(curvature + jnp.diag(is_null.astype(x.dtype)))
    root = jax.scipy.linalg.solve_triangular(factor, directions.T, lower=True).T

    null_space = divide(found.directions / units[:, None], lengths[None])
    null_space = jnp.where(is_null[None], null_space, 0)
    null_space = jnp.hstack([null_space, jnp.diag(is_unused.astype(x.dtype))])
    return Covariance(root / units[:, None], null_space, units, jnp.zeros(x.size, bool))


def _with_hessian(gradient_at: VectorFunction, x: Vector) -> tuple[Vector, VectorFunction]:
    """The gradient, and products with the Hessian. It is symmetric, so either mode gives them."""
    if has_forward_mode(gradient_at, x):
        return jax.linearize(gradient_at, x)
    gradient, pullback = jax.vjp(gradient_at, x)
    return gradient, lambda v: pullback(v)[0]
