"""The parameters that `fit` and `uncertainty` work on, and how their results go back."""

from collections import OrderedDict
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ...._math import Named, cast, dtype_of
from ...._model.hazards import check_model
from ...._model.layout import Layout
from ...._model.selectors import Selector
from ...._model.survey import Declarations, survey
from ..inputs import with_floating_numbers


class Unknowns:
    """A user's tree of parameters, split into those that vary and those that are frozen.

    Attributes:
        model: The tree, with its numbers as arrays.
        layout: Which of its leaves are parameters.
        free: The parameters that vary, by name and in the tree's order.
        frozen: The others.
    """

    def __init__(self, params: PyTree, frozen: Selector):
        self.model = with_floating_numbers(params)
        self.layout, _ = survey(self.model, Declarations(frozen=frozen))
        check_model(self.model, self.layout)
        named = {name: _strong(x) for name, x in self.layout.read(self.model).items()}
        self.free = in_order(self.layout, named)
        self.frozen = {name: named[name] for name in self.layout.untrained}
        if not any(x.size for x in self.free.values()):
            raise ValueError("There is nothing to fit: no parameter is a number that may vary.")

    def as_model(self, named: Named) -> PyTree:
        return self.layout.write(self.model, named)


def in_order(layout: Layout, named: Named) -> Named:
    """The parameters that vary. JAX would sort a plain dict, and so put "10" before "2"."""
    return OrderedDict(layout.pick(named))


def _strong(x: Any) -> Any:
    """In the dtype that JAX will give it, without the cost of moving it to a device."""
    if isinstance(x, jax.Array):
        return cast(x, x.dtype)
    return np.asarray(x, dtype_of(x))
