"""The fixed facts about one parameter."""

import enum
from typing import Any, NamedTuple

import numpy as np

from .axes import Axes, Role


class Source(enum.Enum):
    """Where a parameter's role came from."""

    DECLARATION = "declaration"
    LAYER = "layer"
    TRACE = "trace"


class Parameter(NamedTuple):
    """What `init` found out about one array of the model.

    A `Where` selector is given one for each array, and a wrapper finds them in `ctx.parameters`.

    Attributes:
        path: Its place in the tree, such as `.layers[0].weight`.
        dtype: Its dtype in the model.
        role: What it does in the model.
        axes: Its shape, and what each axis means.
        source: Where the role came from, or `None` if the array is undeclared. It is an enum,
            whose `value` is `"declaration"`, `"layer"` or `"trace"`.
        layer: The name of the layer class that owns it, if one does.
        frozen: Whether it is frozen for the whole optimizer, rather than just outside one group.
            It is still false while `init` applies its own arguments, such as `frozen=`.
        domain: If it is a hyperparameter of another optimizer, the range that each step clips it
            to. Otherwise `None`.
        is_tied: Whether the trace showed that it is both an embedding table and the output layer.
        may_decay: False if the trace showed that it is read only through `stop_gradient`.
        is_locked: Whether the model itself says that it never trains, with `paramax.NonTrainable`.
    """

    path: str
    dtype: np.dtype
    role: Role
    axes: Axes
    source: Source | None = None
    layer: str | None = None
    frozen: bool = False
    domain: Any = None
    is_tied: bool = False
    may_decay: bool = True
    is_locked: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return self.axes.shape
