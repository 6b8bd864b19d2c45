"""The rule of each JAX primitive, by its name. A primitive without one goes to `unknown`.

A rule takes an `Operation`, records any use of a parameter, and returns a `Value` for each output.
"""

from collections.abc import Callable, Sequence

from ..values import Value
from . import arithmetic, lookups, loops, moves, products, reductions
from .opaque import backward, unknown
from .operation import Operation

__all__ = ["RULES", "Operation", "unknown"]

RULES: dict[str, Callable[[Operation], Sequence[Value]]] = {
    **arithmetic.RULES,
    **lookups.RULES,
    **loops.RULES,
    **moves.RULES,
    **products.RULES,
    **reductions.RULES,
    "backward": backward,
}
