"""The fixed facts about one parameter."""

import enum
from typing import Any, NamedTuple

import numpy as np

from .axes import Axes, Role


class Source(enum.Enum):
    """What told eqopt a parameter's role."""

    DECLARATION = "declaration"
    LAYER = "layer"
    TRACE = "trace"


class Parameter(NamedTuple):
    """What `init` found out about one array of the model.

    Attributes:
        path: Its place in the tree, such as `.layers[0].weight`.
        dtype: Its dtype in the model.
        role: What it does in its layer.
        axes: Its shape, and what each axis means.
        source: Where the role came from, or `None` if the array is undeclared.
        layer: The name of the layer class that owns it, if one does.
        frozen: Whether it is frozen for the whole optimizer, rather than just outside one group.
        domain: The values that it may take, if it is another optimizer's hyperparameter.
        is_tied: Whether the trace showed that it is both an embedding table and the output layer.
        may_decay: False if the trace showed that it is read only through `stop_gradient`.
        is_locked: The model itself says that it never trains, as `paramax.NonTrainable` does.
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
        return self.axes.shape

    def could_be(self, role: Role) -> bool:
        """Whether it is undeclared, and has the rank of an array with this role."""
        if self.source is not None:
            return False
        rank = len(self.axes.layer)
        if role in (Role.BIAS, Role.NORM):
            return rank == 1
        return rank > 1 and role is not Role.OTHER
