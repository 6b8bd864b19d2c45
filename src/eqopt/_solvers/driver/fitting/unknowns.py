"""The parameters that `fit` and `uncertainty` work on, and the names of their entries."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ...._math import Named, cast, dtype_of, widened
from ...._math.vector import Vector, as_tree
from ...._model.checks import check_model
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
        frozen: The other parameters.
    """

    def __init__(self, params: PyTree, frozen: Selector):
        self.model = with_floating_numbers(params)
        self.layout, _ = survey(self.model, Declarations(frozen=frozen))
        check_model(self.model, self.layout)
        named = {name: _strongly_typed(x) for name, x in self.layout.read(self.model).items()}
        self.free = free_in_order(self.layout, named)
        self.frozen = {name: named[name] for name in self.layout.untrained}
        if not any(x.size for x in self.free.values()):
            raise ValueError(
                "There is nothing to fit: the parameters hold no numbers, or all are frozen."
            )

    def as_model(self, named: Named) -> PyTree:
        return self.layout.write(self.model, named)


def free_in_order(layout: Layout, named: Named) -> Named:
    """The parameters that vary. JAX would sort a plain dict, and so put "10" before "2"."""
    return OrderedDict(layout.pick(named))


def errors_by_name(stderr: Vector, free: Named, frozen: Named) -> Named:
    """The standard errors in the shapes of the parameters, with 0 for the frozen ones."""
    return jax.tree.map(jnp.zeros_like, frozen) | as_tree(stderr, jax.tree.map(widened, free))


def entry_names(params: Named) -> tuple[str, ...]:
    """A name for each real number in `params`, such as `w[0, 1]` or `z.imag`."""
    names = []
    for name, x in params.items():
        suffixes = (".real", ".imag") if jnp.iscomplexobj(x) else ("",)
        for suffix in suffixes:
            for index in np.ndindex(jnp.shape(x)):
                position = str(list(index)) if index else ""
                names.append(f"{name}{position}{suffix}")
    return tuple(names)


def _strongly_typed(x: Any) -> Any:
    """`x` in the dtype that JAX will give it, without the cost of moving it to a device."""
    if isinstance(x, jax.Array):
        return cast(x, x.dtype)
    return np.asarray(x, dtype_of(x))
