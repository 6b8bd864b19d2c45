"""The covariance of the parameters at a minimum, and what it says of each."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from ...._math import Count, Flag, Named, Scalar, divide, norm, safe_sqrt
from ...._math.derivatives import VectorFunction
from ...._math.vector import Matrix, Vector, column_norms, matrix_of
from ...searches.svd import svd
from ..curvature import diagonalised


class Spread(NamedTuple):
    """A covariance in `units`, as `root @ root.T`, which keeps the digits of strong correlations.

    Attributes:
        root: It leaves out the directions that the data cannot determine.
        unknown: Those directions as columns, or zeros. Each has a length of 1 in `units`.
        units: For each parameter, a change that has about the same effect as for the others.
        is_held: The parameters at a bound, which are taken as fixed.
        noise: A factor on all standard errors.
    """

    root: Matrix
    unknown: Matrix
    units: Vector
    is_held: Bool[Array, " n"]
    noise: Scalar | float = 1.0

    def scaled_by_scatter(self, length: Scalar, dof: Count) -> "Spread":
        """With the noise that residuals of this norm suggest. With none to spare, it is inf."""
        scatter = length / jnp.sqrt(jnp.maximum(dof, 1).astype(length.dtype))
        return self._replace(noise=jnp.where(dof > 0, scatter, jnp.inf))

    def only_if(self, is_minimum: Flag) -> "Spread":
        """Short of a minimum, the curvature says nothing about the errors, so all are NaN."""
        return self._replace(
            root=self.root * jnp.where(is_minimum, 1, jnp.nan),
            unknown=jnp.where(is_minimum, self.unknown, 0),
            noise=jnp.where(is_minimum, self.noise, jnp.nan),
        )

    @property
    def rank(self) -> Count:
        """The number of directions that the data determine."""
        return jnp.sum(jnp.all(self.unknown == 0, axis=0), dtype=jnp.int32)

    @property
    def is_undetermined(self) -> Bool[Array, " n"]:
        return (_is_significant(self.unknown) | jnp.isinf(self.noise)) & ~self.is_held

    @property
    def stderr(self) -> Vector:
        stderr = jnp.where(
            self.is_undetermined, jnp.inf, self.noise * self.units * _row_lengths(self.root)
        )
        return jnp.where(self.is_held, jnp.nan, stderr)

    @property
    def covariance(self) -> Matrix:
        root = self.noise * self.units[:, None] * self.root
        covariance = self._without_meaningless(root @ root.T)
        return jnp.where(jnp.diag(self.is_undetermined), jnp.inf, covariance)

    @property
    def correlation(self) -> Matrix:
        directions = divide(self.root, _row_lengths(self.root)[:, None])
        return self._without_meaningless(directions @ directions.T)

    def propagated(self, jacobian: Matrix) -> Vector:
        """The standard errors of functions of the parameters, each with its gradient in a row."""
        jacobian = jnp.where(self.is_held[None], 0, jacobian * self.units[None])
        stderr = self.noise * norm(jacobian @ self.root, [1])[:, 0]
        return jnp.where(self._is_unknown(jacobian), jnp.inf, stderr)

    def _is_unknown(self, jacobian: Matrix) -> Bool[Array, " m"]:
        scaled = lax.stop_gradient(jacobian)
        scaled = divide(scaled, jnp.max(abs(scaled), axis=1, keepdims=True))
        return _is_significant(scaled @ self.unknown)

    def _without_meaningless(self, matrix: Matrix) -> Matrix:
        has_none = self.is_held | self.is_undetermined
        return jnp.where(has_none[:, None] | has_none[None], jnp.nan, matrix)


def _row_lengths(matrix: Matrix) -> Vector:
    return safe_sqrt(jnp.sum(matrix**2, axis=1))


def _is_significant(overlaps: Matrix) -> Bool[Array, " m"]:
    """Whether a row overlaps an unknown direction by more than the rounding of that direction."""
    return jnp.max(abs(overlaps), axis=1) > jnp.finfo(overlaps.dtype).eps ** (1 / 3)


def spread_of_residuals(jacobian: Matrix, is_held: Bool[Array, " n"]) -> Spread:
    """`(J'J)^-1`, from the SVD of `J` with its columns scaled. `J'J` would lose half the digits."""
    rows, columns = jacobian.shape
    jacobian = jnp.where(is_held[None], 0, jacobian)
    fixed = lax.stop_gradient(jacobian)
    norms = column_norms(fixed)
    units = divide(1, norms, otherwise=1)
    is_finite = jnp.isfinite(jnp.sum(norms + units))
    scaled = jnp.where(is_finite, fixed * units[None], 0)
    _, values, right = svd(jnp.pad(scaled, [(0, max(columns - rows, 0)), (0, 0)]))
    values = jnp.where(is_finite, values, jnp.nan)

    noise = (8 + rows**0.5 / 2) * jnp.finfo(values.dtype).eps * jnp.max(values)
    is_unknown = values <= noise
    root = right.T * jnp.where(is_unknown, 0, 1 / values)[None]
    unknown = jnp.where(is_unknown[None], right.T, 0)
    return Spread(_following(root, jacobian * units[None]), unknown, units, is_held)


@jax.custom_jvp
def _following(root: Matrix, jacobian: Matrix) -> Matrix:
    """`root`, with a derivative. That of an SVD would be NaN where two values are equal."""
    return root


@_following.defjvp
def _differentiate_root(primals: tuple, tangents: tuple) -> tuple[Matrix, Matrix]:
    _, jacobian = primals
    root = _following(*primals)
    return root, -root @ ((jacobian @ root).T @ (tangents[1] @ root))


def spread_of_likelihood(hessian: VectorFunction, like: Vector) -> Spread:
    """The inverse of the Hessian. It is NaN if the Hessian is not that of a minimum."""
    eps = jnp.finfo(like.dtype).eps
    found = diagonalised(lambda v: lax.stop_gradient(hessian(v)), lax.stop_gradient(like))
    is_ignored = found.units == 0
    units = jnp.where(is_ignored, 1, found.units)
    lengths = norm(found.directions / units[:, None], [0])[0]
    # Along a valley of equal minima, the error of the point itself shows as a slight concavity.
    is_slight = abs(found.values) <= eps**0.5 * lengths**2
    is_unknown = (abs(found.values) <= found.noise) | ((found.values < 0) & is_slight)

    directions = jnp.where(is_unknown[None], 0, found.directions)
    curvature = directions.T @ matrix_of(lambda v: hessian(directions @ v), like)
    factor = jnp.linalg.cholesky(curvature + jnp.diag(is_unknown.astype(like.dtype)))
    root = jax.scipy.linalg.solve_triangular(factor, directions.T, lower=True).T

    unknown = divide(found.directions / units[:, None], lengths[None])
    unknown = jnp.where(is_unknown[None], unknown, 0)
    unknown = jnp.hstack([unknown, jnp.diag(is_ignored.astype(like.dtype))])
    return Spread(root / units[:, None], unknown, units, jnp.zeros(like.size, bool))


def entry_names(params: Named) -> tuple[str, ...]:
    """A name for each real number in `params`, such as `w[0, 1]` or `z.imag`."""
    names = []
    for name, x in params.items():
        for part in (".real", ".imag") if jnp.iscomplexobj(x) else ("",):
            for index in np.ndindex(jnp.shape(x)):
                position = str(list(index)) if index else ""
                names.append(f"{name}{position}{part}")
    return tuple(names)
