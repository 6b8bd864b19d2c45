"""What `minimize` needs to know about an optimizer that has constraints."""

import abc
from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jaxtyping import Bool, PyTree

from ..._base import AbstractWrapper, Inner, option
from ..._math import Flag
from ..._math.vector import Vector, as_vector
from ..solver import AbstractSolver

Constraint = Callable[..., PyTree]


class AbstractConstrained(AbstractSolver, AbstractWrapper[Inner]):
    """The base class of methods for constrained minimisation, such as `Constrained`.

    `minimize` uses these methods to require a feasible point before it reports convergence, and to
    differentiate the constrained minimum. In them, `values` is one real vector that holds all that
    `equal` returns, followed by all that `at_most` returns.

    Attributes:
        equal: A function `equal(params, *args)`, every entry of which must be 0.
        at_most: A function `at_most(params, *args)`, every entry of which must be at most 0.
    """

    equal: Constraint | None = option(None)
    at_most: Constraint | None = option(None)

    needs = ("loss",)

    @property
    @abc.abstractmethod
    def multipliers(self) -> tuple[PyTree, PyTree]:
        """The Lagrange multipliers of `equal` and `at_most`, each shaped like its constraint.

        At a minimum, the gradient of `loss + sum(multipliers * constraints)` is zero.
        """

    @abc.abstractmethod
    def with_multipliers(self, multipliers: tuple[PyTree, PyTree]) -> Self:
        """A copy with these multipliers. `minimize` uses it to attach their derivatives."""

    @abc.abstractmethod
    def penalty_residuals(self, values: Vector) -> Vector:
        """The residuals whose sum of squares is currently added to the loss as a penalty."""

    @abc.abstractmethod
    def is_feasible(self, values: Vector) -> Flag:
        """Whether all constraints hold, up to rounding.

        An inequality whose multiplier is not zero must also be active, that is, equal to 0.
        """

    def is_inequality(self) -> Bool[np.ndarray, " m"]:
        """Which entries of `values` come from `at_most`."""
        sizes = [jax.eval_shape(as_vector, tree).size for tree in self.multipliers]
        return np.repeat([False, True], sizes)
