"""Type aliases, and the decorator that enforces annotations on public methods."""

from typing import Any, TypeAlias, TypedDict, TypeVar

from beartype import BeartypeConf, beartype
from jaxtyping import Array, Bool, Float, Inexact, Int, Real

Tree = TypeVar("Tree")

Named: TypeAlias = dict[str, Array]
"""One array per parameter, by the parameter's name."""

Slots: TypeAlias = dict[str, Array]
"""The state of one parameter, by slot."""

Buffers: TypeAlias = dict[str, dict[str, Any]]
"""The state of all parameters as it is stored: by slot, and then by parameter or pack."""

Tensor: TypeAlias = Inexact[Array, "*shape"]
Magnitudes: TypeAlias = Float[Array, "*shape"]  # real even for a complex parameter
Scalar: TypeAlias = Real[Array, ""]
Count: TypeAlias = Int[Array, ""]
Flag: TypeAlias = Bool[Array, ""] | bool


class NoSlots(TypedDict):
    pass


class Moments(TypedDict):
    """Adam's two slots."""

    mu: Tensor
    nu: Magnitudes


checked = beartype(conf=BeartypeConf(violation_type=TypeError, is_color=False))
