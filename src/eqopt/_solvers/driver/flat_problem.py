"""A `Problem` as functions of one real vector, for the linear algebra on its Hessian."""

import jax
import jax.numpy as jnp

from ..._math import Named, Scalar, widened
from ..._math.vector import Vector, as_tree, as_vector
from .problem import Problem


class FlatProblem:
    """`like` gives the names, shapes and dtypes of the parameters that a vector stands for."""

    def __init__(self, problem: Problem, like: Named):
        self.problem = problem
        self.like = jax.tree.map(widened, like)

    def params(self, x: Vector) -> Named:
        return as_tree(x, self.like)

    def real_entries(self, x: Vector) -> Named:
        """Like `params`, but with the mean of its two parts in place of each complex entry."""
        params = self.params(x)
        return {n: (z.real + z.imag) / 2 if jnp.iscomplexobj(z) else z for n, z in params.items()}

    def merit(self, x: Vector) -> Scalar:
        return self.problem.merit(self.params(x)).astype(x.dtype)

    def penalised_merit(self, x: Vector) -> Scalar:
        """The merit plus any penalty that is not smooth, such as L1."""
        return self.merit(x) + self.problem.penalty(self.params(x)).astype(x.dtype)

    def proximal(self, x: Vector, steps: Vector) -> Vector:
        if self.problem.is_unrestricted:
            return x
        params = self.problem.proximal(self.params(x), self.real_entries(steps))
        return as_vector(params, x.dtype)

    def projected(self, x: Vector) -> Vector:
        """The nearest point within the bounds and sets. A step of 0 leaves out the penalties."""
        return self.proximal(x, jnp.zeros_like(x))

    def shared_steps(self, steps: Vector) -> Vector:
        """The steps as `proximal` will use them: the same for both parts of a complex entry."""
        parts = {}
        for name, step in self.real_entries(steps).items():
            parts[name] = (step, step) if jnp.iscomplexobj(self.like[name]) else step
        return as_vector(parts, steps.dtype)
