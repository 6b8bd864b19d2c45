"""The result of `minimize`."""

import dataclasses
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from ..._base import AbstractOptimizer
from ..._math import Count, Scalar, Tree, is_inexact, is_traced, show
from .stopping import Status, has_converged

Optimizer = TypeVar("Optimizer", bound=AbstractOptimizer)

_MAX_SHOWN = 12  # numbers, in the repr of a result


class Result(eqx.Module, Generic[Tree, Optimizer]):
    """What `minimize` returns. Under `vmap`, each array has a batch axis.

    Attributes:
        params: The model, at the last step where the weights, loss and gradient were all finite.
        opt: The optimizer that goes with them. Pass both to `minimize` to continue.
        loss: The loss at `params`, without any penalty of the optimizer's, such as L1.
        steps: The number of steps that led there.
        status: Why it stopped, as an integer that equals a member of `Status`. Its name is
            `Status(int(status)).name`.
        aux: With `has_aux`, what the loss returns beside its value at `params`.
    """

    params: Tree
    opt: Optimizer
    loss: Scalar
    steps: Count
    status: Count
    aux: Any = None

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether `status` is `GTOL`, `FTOL` or `XTOL`."""
        return has_converged(self.status)

    def __repr__(self) -> str:
        if is_traced(self.status) or jnp.ndim(self.status):
            return f"Result(status={show(self.status)}, loss={show(self.loss)})"
        items = [
            f"converged={bool(self.converged)}",
            f"status={Status(int(self.status)).name}",
            f"loss={show(self.loss)}",
            f"steps={int(self.steps)}",
            f"params={_shown(self.params)}",
        ]
        return f"Result({', '.join(items)})"


def _shown(params: PyTree) -> str:
    arrays = [x for x in jax.tree.leaves(params) if is_inexact(x)]
    size = sum(map(jnp.size, arrays))
    if size > _MAX_SHOWN or is_traced(arrays):
        return f"<{size:,} numbers>"

    def as_text(x: Any) -> Any:
        if not is_inexact(x):
            return x
        return _Text(np.array2string(np.asarray(x), precision=6, separator=", "))

    texts = jax.tree.map(as_text, params)
    return " ".join(repr(texts).split())


@dataclasses.dataclass(frozen=True, repr=False)
class _Text:
    """A string whose repr has no quotation marks."""

    text: str

    def __repr__(self) -> str:
        return self.text
