"""The residuals of a least-squares loss as one vector, and their Jacobian."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._math import Named
from .._math.derivatives import Term, value_and_jacobian
from .._math.vector import Matrix, Vector, as_tree, as_vector


class Residuals:
    """The residuals as a function of the parameters, with both as one real vector."""

    def __init__(self, terms: Sequence[Term], like: Named):
        self._terms = terms
        self._like = like

    def __call__(self, x: Vector) -> Vector:
        parts = []
        for term in self._terms:
            if term.points is None:
                parts.append(self._of_point(term, None, x))
            else:
                of_point = functools.partial(self._of_point, term, x=x)
                parts.append(jax.vmap(of_point)(term.points).ravel())
        return jnp.concatenate(parts)

    def with_jacobian(self, x: Vector) -> tuple[Vector, Matrix]:
        values, rows = [], []
        for term in self._terms:
            of_point = functools.partial(self._with_jacobian_of_point, term, x)
            if term.points is None:
                value, jacobian = of_point(None)
            else:
                value, jacobian = jax.vmap(of_point)(term.points)
            values.append(value.ravel())
            rows.append(jacobian.reshape(value.size, x.size))
        return jnp.concatenate(values), jnp.concatenate(rows)

    def _of_point(self, term: Term, point: Any, x: Vector) -> Vector:
        return as_vector(term.function(as_tree(x, self._like), point), x.dtype)

    def _with_jacobian_of_point(self, term: Term, x: Vector, point: Any) -> tuple[Vector, Matrix]:
        return value_and_jacobian(functools.partial(self._of_point, term, point), x)
