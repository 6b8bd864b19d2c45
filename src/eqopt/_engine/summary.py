"""A table of what an optimizer does to each parameter."""

from __future__ import annotations

import collections
import functools
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .. import _fusion
from .._math import is_traced, working_dtype
from .._model.axes import Axes
from .._model.paths import Flat
from . import driver
from .leaf import picking
from .stack import parts
from .tunable import kind_of

if TYPE_CHECKING:
    from .part import Part


def table(outermost: Part) -> str:
    layout, rules, origins, decayed = outermost._layout, {}, {}, set()
    size = collections.Counter({name: _bytes(x) for name, x in outermost._remainder.items()})
    for _, part in parts(outermost):
        for key, names in part._plan.buffers.items():
            held = _bytes([slot[key] for slot in part.state.values() if key in slot])
            size.update(dict.fromkeys(names, held // len(names)))
        if _has_decay(part):
            decayed.update(n for n in part._plan.specs if "no_decay" not in picking(part, n))
        if kind_of(part) == "rule":
            rules |= dict.fromkeys(part._plan.specs, type(part).__name__)
            origins |= {n: _origin(part._joined[i]) for n, i in part._plan.cohorts.items()}

    fused = _fusion_by_name(outermost)
    verdicts = set(fused.values())

    def row(name: str) -> dict[str, str]:
        param, is_frozen = layout.params[name], name in layout.frozen
        return {
            "name": name,
            "shape": str(param.shape),
            "role": param.role.name,
            "axes": _words(param.axes),
            "rule": rules.get(name, "-"),
            "status": "frozen" if is_frozen else "decayed" if name in decayed else "-",
            **({"state": "-" if is_frozen else origins.get(name, "carried")} if origins else {}),
            **({"fused": fused.get(name, "-")} if len(verdicts) > 1 else {}),
            "state bytes": f"{size[name]:,}",
        }

    found = list(map(row, layout.params))
    rows = [tuple(x) for x in found[:1]] + [tuple(x.values()) for x in found]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows
    ]

    def values(params: dict[str, Any]) -> int:
        return sum(math.prod(param.shape) for param in params.values())

    counts = f"{values(layout.trainable):,} trainable and {values(layout.frozen):,} frozen values"
    lines.append(f"total: {counts}, {size.total():,} bytes of state")
    return "\n".join(lines + [f"fused: {x}" for x in verdicts if len(verdicts) == 1])


def _fusion_by_name(part: Part) -> dict[str, str]:
    """Whether the kernel would have a part in each parameter's update, or why not."""
    trainable = part._layout.trainable
    params: Any = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in trainable.items()}
    if reason := "this is a batch" if part.count.shape else driver.why_not_fused(part, params):
        return dict.fromkeys(trainable, f"no, {reason}")
    run = driver.in_place(functools.partial(driver.run_phases, Flat({}).structure, True, None))
    try:
        flags, _ = _fusion.fused_results(run, (params, 0.0, None), (params, part))
    except Exception:  # a hook wants the real model, or the axes of a shard_map
        return dict.fromkeys(trainable, "not known without the model")

    def verdict(name: str) -> str:
        if flags[name]:
            return "yes"
        if working_dtype(dtype := trainable[name].dtype) != np.float32:
            return f"no, {dtype}"
        is_large = _fusion.is_worth_a_call([math.prod(trainable[name].shape)])
        return "no, its formula" if is_large else "no, its size or formula"

    return {name: verdict(name) for name in trainable}


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _has_decay(part: Part) -> bool:
    rate = getattr(part, "weight_decay", getattr(part, "weight_decay_rate", None))
    if isinstance(rate, jax.Array) and not is_traced(rate):
        return bool(rate.any())
    return rate is not None


def _words(axes: Axes) -> str:
    """The axes as `init(axes=)` takes them."""
    kinds = {"stack": axes.stack, "in": axes.inputs, "out": axes.outputs}
    words = {axis: word for word, own in kinds.items() for axis in own}
    splits = enumerate(axes.splits or (1,) * len(axes.shape))
    return " ".join(f"{n}*" * (n > 1) + words.get(axis, "-") for axis, n in splits) or "-"


def _origin(joined: Any) -> str:
    """Where a parameter's state comes from, after `carry`."""
    if is_traced(joined) or isinstance(joined, jax.ShapeDtypeStruct):
        return "?"
    first, last = np.min(joined), np.max(joined)
    if first != last:
        return f"carried, {np.sum(joined == last)} rows fresh"
    return "carried" if last < 0 else f"fresh at {last}"
