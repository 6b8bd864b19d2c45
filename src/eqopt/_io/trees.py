"""Turn a user's tree into named arrays, and back."""

import functools
import os
from collections.abc import Container
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import PyTree

from .._engine.entries import entries, restored, setting_entries
from .._engine.part import Part
from .._math import Tree, as_weak_as, copied_like, dtype_of, is_array, is_numeric, placed_like
from .._math.types import checked
from .._model.mismatch import complain, differences
from .._model.paths import unique_names
from . import file
from .description import describe

_MEND = "Build `like` as the saved run built its model and optimizer, init included."


@checked
def save(path: str | os.PathLike, tree: PyTree) -> None:
    """Write a tree, usually `(model, opt)`, to one safetensors file.

    Arrays, keys and Python numbers are saved; `load` takes all else from `like`. The
    write is atomic: if it fails, an earlier file at `path` stays whole.

    Example:
        ```python
        opt = eqopt.AdamW(1e-3).init(model)
        eqopt.save("run.safetensors", (model, opt))
        model, opt = eqopt.load("run.safetensors", (model, opt))
        ```
    """
    arrays, optimizers = {}, {}
    for name, leaf in _named(tree)[0].items():
        own = {name: leaf} if is_numeric(leaf) else {}
        if isinstance(leaf, Part):
            own = {f"{name}/{key}": x for key, x in entries(leaf, decoded=False).items()}
            optimizers[name] = describe(leaf)
        if clashes := arrays.keys() & own.keys():
            raise ValueError(f"Two parts of the tree would both be saved as {min(clashes)}.")
        arrays |= own
    for name, x in arrays.items():
        _require_values(name, x)
    file.write(Path(path), arrays, {"optimizers": optimizers})


@checked
def load(path: str | os.PathLike, like: Tree, *, hyperparameters: str = "saved") -> Tree:
    """Read a file that `save` wrote, into a tree shaped and placed like `like`.

    Args:
        path: The file.
        like: The tree as a new run would build it. It may be abstract, from
            `eqx.filter_eval_shape`.
        hyperparameters: `"saved"`, or `"current"` to keep the hyperparameters, schedules
            and options of `like`.

    Raises:
        TypeError: The file holds another optimizer, model, shape or dtype.
        ValueError: The file is truncated, foreign, or from a newer release.
    """
    if hyperparameters not in ("saved", "current"):
        raise ValueError(f'hyperparameters must be "saved" or "current", not {hyperparameters!r}.')
    arrays, header = file.read(Path(path))
    leaves, treedef = _named(like)
    optimizers = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Part)}
    compare = functools.partial(
        _compare, path, header["optimizers"], {n: describe(x) for n, x in optimizers.items()}
    )
    compare("classes", _MEND)
    if hyperparameters == "saved":
        compare("options", 'Construct it as before, or pass hyperparameters="current".')

    own = {name: _take(arrays, f"{name}/", leaves) for name in optimizers}
    plain = {name: x for name, x in leaves.items() if is_numeric(x)}
    expected = {name: x if is_array(x) else np.asarray(x) for name, x in plain.items()}
    complain(f"{path} does not fit `like`", differences(expected, arrays, _dtypes_fit), _MEND)

    leaves |= {name: _leaf_like(old, arrays[name]) for name, old in plain.items()}
    for name, opt in optimizers.items():
        if hyperparameters == "current":
            for key in header["optimizers"][name]["hyperparameters"]:
                del own[name][key]
            own[name] |= _current_settings(opt)
        leaves[name] = restored(opt, own[name], f"The optimizer in {path}")
    # Last, since the slots name the parameters that differ. Earlier releases trained buffers.
    if not any(opt._layout.passive for opt in optimizers.values()):
        compare("parameters", _MEND)
    return treedef.unflatten(leaves.values())


def _named(tree: PyTree) -> tuple[dict[str, Any], Any]:
    def is_optimizer(x: Any) -> bool:
        return isinstance(x, Part) and x._layout is not None

    found, treedef = jax.tree.flatten_with_path(tree, is_leaf=is_optimizer)
    names = unique_names([path for path, _ in found], root="root")
    return {name: leaf for name, (_, leaf) in zip(names, found, strict=True)}, treedef


def _require_values(name: str, held: Any) -> None:
    for x in jax.tree.leaves(held):
        if isinstance(x, Tracer | jax.ShapeDtypeStruct):
            raise TypeError(f"{name} is abstract. Call save outside jit, on real arrays.")
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            raise ValueError(f"{name} is spread over several processes. Save such runs with Orbax.")


def _take(arrays: dict[str, Any], prefix: str, but: Container[str]) -> dict[str, Any]:
    keys = [key for key in arrays if key.startswith(prefix) and key not in but]
    return {key.removeprefix(prefix): arrays.pop(key) for key in keys}


def _compare(path: Any, saved: dict, current: dict, section: str, mend: str) -> None:
    theirs, ours = (
        {
            f"{name}/{key}".rstrip("/"): text
            for name, d in side.items()
            for key, text in d[section].items()
        }
        for side in (saved, current)
    )
    # An option that the file lacks is newer than it, or is that of a replaced schedule.
    keys = theirs if section == "options" else theirs | ours
    lines = (
        f"{key}: the file has {theirs.get(key, 'none')}, `like` has {ours.get(key, 'none')}"
        for key in keys
        if theirs.get(key) != ours.get(key)
    )
    complain(f"{path} holds another optimizer", lines, mend)


def _current_settings(opt: Part) -> dict[str, Any]:
    settings = setting_entries(opt)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in settings.values()):
        raise TypeError(
            'hyperparameters="current" needs their values, so `like` cannot be abstract.'
        )
    return settings


def _dtypes_fit(like: Any, saved: Any) -> bool:
    # A step turns Python numbers and NumPy arrays into JAX's canonical dtypes.
    may_change = like.shape == () or isinstance(like, np.ndarray)
    return saved.dtype == like.dtype or (may_change and dtype_of(saved) == dtype_of(like))


def _leaf_like(old: Any, saved: Any) -> Any:
    if not is_array(old):
        return saved.item()
    if isinstance(old, np.ndarray | np.generic):
        return saved if isinstance(old, np.ndarray) else saved[()]
    return placed_like(as_weak_as(old, copied_like(saved, old)), old)
