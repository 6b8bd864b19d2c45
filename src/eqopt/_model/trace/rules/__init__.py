"""One small rule for each primitive, by its name. Any other goes to `unknown`."""

from collections.abc import Callable, Sequence

from ..evidence import Operation
from ..values import Value
from . import arithmetic, lookups, loops, moves, products, reductions
from .opaque import backward, unknown

__all__ = ["RULES", "unknown"]

RULES: dict[str, Callable[[Operation], Sequence[Value]]] = {
    **arithmetic.RULES,
    **lookups.RULES,
    **loops.RULES,
    **moves.RULES,
    **products.RULES,
    **reductions.RULES,
    "backward": backward,
}
