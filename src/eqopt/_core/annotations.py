"""Type aliases, and the decorator that enforces annotations on public methods."""

from typing import Any, TypeAlias, TypeVar

from beartype import BeartypeConf, beartype
from jaxtyping import Array, Bool, Inexact, Int, Real

Tree = TypeVar("Tree")

Named: TypeAlias = dict[str, Array]
"""One array per parameter, by the parameter's name."""

Slots: TypeAlias = dict[str, Array]
"""The state of one parameter, by slot."""

State: TypeAlias = dict[str, dict[str, Any]]
"""The state of all parameters, by slot and then by name."""

Tensor: TypeAlias = Inexact[Array, "*shape"]
Scalar: TypeAlias = Real[Array, ""]
Count: TypeAlias = Int[Array, ""]
Flag: TypeAlias = Bool[Array, ""] | bool

checked = beartype(conf=BeartypeConf(violation_type=TypeError, is_color=False))
