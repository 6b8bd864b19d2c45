"""A table of what an optimizer does to each parameter."""

import collections
import math
from typing import Any

import jax

from .arrays import is_traced
from .part import Part

_HEADER = ("name", "shape", "role", "rule", "status", "state bytes")


def table(outermost: Part, rules: dict[str, str]) -> str:
    """`rules` names the rule of each trainable parameter."""
    layout = outermost._layout
    size = collections.Counter({name: _bytes(x) for name, x in outermost._remainder.items()})
    decayed = set()
    for _, part in outermost._walk():
        for key, names in part._plan.buffers.items():
            held = _bytes([slot[key] for slot in part.state.values() if key in slot])
            size.update(dict.fromkeys(names, held // len(names)))
        if _has_decay(part):
            decayed.update(filter(part._decays, part._plan.specs))

    rows: list[tuple[str, ...]] = [_HEADER]
    for name, param in layout.params.items():
        status = "frozen" if name in layout.frozen else "decayed" if name in decayed else "-"
        rows.append(
            (
                name,
                str(param.shape),
                param.role.name,
                rules.get(name, "-"),
                status,
                f"{size[name]:,}",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows
    ]

    def values(params: dict[str, Any]) -> int:
        return sum(math.prod(param.shape) for param in params.values())

    counts = f"{values(layout.trainable):,} trainable and {values(layout.frozen):,} frozen values"
    return "\n".join([*lines, f"total: {counts}, {size.total():,} bytes of state"])


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _has_decay(part: Part) -> bool:
    rate = getattr(part, "weight_decay", getattr(part, "weight_decay_rate", None))
    if isinstance(rate, jax.Array) and not is_traced(rate):
        return bool(rate.any())
    return rate is not None
