"""Write a tree to a file."""

import collections
import os
import random
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import PyTree

from .._math import is_numeric
from .._math.types import checked
from .._model.checks import check_no_hidden_arrays
from . import file
from .description import describe
from .edits import hashes_of
from .entries import entries
from .trees import is_optimizer, is_plain_list, is_text, places_of, unboxed

# These usually hold the progress of a run, so taking them from `like` would silently lose it.
_WHAT_TO_SAVE_INSTEAD = {
    collections.deque: "list(x)",
    set: "sorted(x)",
    bytes: "x.hex()",
    bytearray: "x.hex()",
    np.random.Generator: "x.bit_generator.state",
    np.random.RandomState: "x.get_state()",
    random.Random: "x.getstate()",
}


@checked
def save(path: str | os.PathLike[str], tree: PyTree) -> None:
    """Write a tree, usually `(model, opt)`, to one safetensors file.

    Arrays, keys, Python numbers and strings are saved; `load` takes everything else from `like`.
    The write is atomic: if it fails, an earlier file at `path` stays intact.

    Raises:
        TypeError: The tree holds arrays inside an object that is not a PyTree, or holds state
            that a file cannot, such as a deque or one of NumPy's random generators.

    Example:
        ```python
        opt = eqopt.AdamW(1e-3).init(model)
        eqopt.save("run.safetensors", (model, opt))
        model, opt = eqopt.load("run.safetensors", (model, opt))
        ```
    """
    places, _ = places_of(tree)
    optimizers = {name: unboxed(x) for name, (_, x) in places.items() if is_optimizer(x)}
    others = {name: x for name, (_, x) in places.items() if name not in optimizers}
    _check_no_lost_state(others)
    check_no_hidden_arrays(others, "saved")

    values = {name: x for name, x in others.items() if _is_saved(x)}
    for name, optimizer in optimizers.items():
        own = {f"{name}/{key}": x for key, x in entries(optimizer).items()}
        if clashes := values.keys() & own.keys():
            raise ValueError(f"Two parts of the tree would both be saved as {min(clashes)}.")
        values |= own
    for name, value in values.items():
        _check_is_readable(name, value)

    descriptions = {}
    for name, optimizer in optimizers.items():
        descriptions[name] = describe(optimizer) | {"constructed": hashes_of(optimizer)}
    file.write(file.local_path(path), values, descriptions)


def _is_saved(value: object) -> bool:
    return is_numeric(value) or is_text(value) or is_plain_list(value)


def _check_no_lost_state(values: dict[str, Any]) -> None:
    for name, value in values.items():
        for cls, substitute in _WHAT_TO_SAVE_INSTEAD.items():
            if isinstance(value, cls):
                raise TypeError(
                    f"{name} is a {type(value).__name__}, which a checkpoint cannot hold. Save "
                    f"{substitute} in its place. If it is a constant, leave it out of the tree, or "
                    "hold it in a static field, eqx.field(static=True)."
                )


def _check_is_readable(name: str, value: Any) -> None:
    for x in jax.tree.leaves(value):
        if isinstance(x, Tracer | jax.ShapeDtypeStruct):
            raise TypeError(f"{name} is abstract. Call save outside jit, on real arrays.")
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            raise ValueError(f"{name} is spread over several processes. Save such runs with Orbax.")
