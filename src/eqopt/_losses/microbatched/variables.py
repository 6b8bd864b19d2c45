"""Pass the state of a Flax NNX module from one micro-batch to the next."""

from typing import Any

import jax
from jaxtyping import PyTree

from ..._model.foreign import is_flax_state, is_variable


class Variables:
    """The variables of a model that its loss may update, such as batch statistics and keys.

    Attributes:
        mutable: Each of them, once. For a model that is not of Flax there are none.
    """

    def __init__(self, model: PyTree):
        self._model = model
        self._leaves, self._structure = jax.tree.flatten(model, is_leaf=_is_mutable)
        self.mutable: list[Any] = list({id(x): x for x in self._leaves if _is_mutable(x)}.values())

    def model_with(self, copies: list[Any]) -> PyTree:
        """The model, with a copy in place of each mutable variable."""
        if not copies:
            return self._model
        by_id = dict(zip(map(id, self.mutable), copies, strict=True))
        return self._structure.unflatten([by_id.get(id(x), x) for x in self._leaves])

    def copy_of_model(self) -> PyTree:
        """A model that a loss can update without any effect on this one."""
        return self.model_with(jax.tree.map(lambda x: x, self.mutable))


def _is_mutable(node: object) -> bool:
    return is_variable(node) and is_flax_state(type(node), ancestors=())
