"""Turn a user's tree into named arrays, and back."""

import os
import re
import warnings
from collections.abc import Callable, Container
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from .._engine.entries import entries, overflows, restored, setting_entries
from .._engine.part import Part
from .._math import Tree, as_weak_as, copied_like, dtype_of, is_array, is_numeric, placed_like, some
from .._math.types import checked
from .._model.doubts import hides_arrays
from .._model.mismatch import complain, differences
from .._model.paths import unique_names
from . import file
from .description import describe, disagreements

_MEND = "Build `like` as the saved run built its model and optimizer, init included."


@checked
def save(path: str | os.PathLike[str], tree: PyTree) -> None:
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
    leaves = {name: leaf for name, (_, leaf) in _named(tree)[0].items()}
    _require_visible(leaves, "saved")
    for name, leaf in leaves.items():
        own = {name: leaf} if is_numeric(leaf) else {}
        if isinstance(leaf, Part):
            own = {f"{name}/{key}": x for key, x in entries(leaf, decoded=False).items()}
            optimizers[name] = describe(leaf)
        if clashes := arrays.keys() & own.keys():
            raise ValueError(f"Two parts of the tree would both be saved as {min(clashes)}.")
        arrays |= own
    for name, x in arrays.items():
        _require_values(name, x)
    file.write(file.local_path(path), arrays, optimizers)


@checked
def load(path: str | os.PathLike[str], like: Tree, *, hyperparameters: str = "saved") -> Tree:
    """Read a file that `save` wrote, into a tree shaped and placed like `like`.

    Args:
        path: The file.
        like: The tree as a new run would build it. It may be abstract, from
            `eqx.filter_eval_shape`. An Ellipsis skips that part of the file, unread, and
            comes back as it is: `model, _ = load(path, (model, ...))`.
        hyperparameters: `"saved"`, or `"current"` to keep the hyperparameters, schedules
            and options of `like`.

    Raises:
        TypeError: The file holds another optimizer, model, shape or dtype.
        ValueError: The file is damaged, foreign, or from a newer release, or `path` is a URL.
    """
    if hyperparameters not in ("saved", "current"):
        raise ValueError(f'hyperparameters must be "saved" or "current", not {hyperparameters!r}.')
    places, treedef = _named(like)
    _require_visible({name: leaf for name, (_, leaf) in places.items()}, "loaded")
    is_skipped = _skipping(places)
    arrays, header = file.read(file.local_path(path), lambda key: not is_skipped(key))
    described = {name: x for name, x in header.optimizers.items() if not is_skipped(name)}
    # The file spells out a name that collided, perhaps with one that is now skipped.
    saved = arrays.keys() | described.keys()
    leaves = {keystr(at) if keystr(at) in saved else n: x for n, (at, x) in places.items()}
    optimizers = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Part)}

    def compare(section: str, mend: str) -> None:
        lines = disagreements(described, optimizers, section, header.version)
        complain(f"{path} holds another optimizer", lines, mend)

    compare("classes", _MEND)
    if hyperparameters == "saved":
        compare("options", 'Construct it as before, or pass hyperparameters="current".')

    own = {name: _take(arrays, f"{name}/", leaves) for name in optimizers}
    plain = {name: x for name, x in leaves.items() if is_numeric(x)}
    complain(f"{path} does not fit `like`", _misfits(plain, arrays), _MEND)
    leaves |= {name: _leaf_like(old, arrays[name]) for name, old in plain.items()}
    for name, opt in optimizers.items():
        if hyperparameters == "current":
            own[name] = _with_settings_of(opt, own[name], described[name]["hyperparameters"])
        leaves[name] = restored(opt, own[name], f"The optimizer in {path}")
    compare("parameters", _MEND)  # last, since the slots name the parameters that differ
    return treedef.unflatten(leaves.values())


def _named(tree: PyTree) -> tuple[dict[str, tuple[KeyPath, Any]], Any]:
    def is_optimizer(x: Any) -> bool:
        return isinstance(x, Part) and x._layout is not None

    found, treedef = jax.tree.flatten_with_path(tree, is_leaf=is_optimizer)
    names = unique_names([path for path, _ in found], root="root")
    return dict(zip(names, found, strict=True)), treedef


def _skipping(places: dict[str, tuple[KeyPath, Any]]) -> Callable[[str], bool]:
    """Tells whether a key of the file belongs where `like` has an Ellipsis."""
    skips = {"": False} | {name: leaf is ... for name, (_, leaf) in places.items()}
    skips |= {keystr(path): leaf is ... for path, leaf in places.values()}
    longest = max(map(len, skips))

    def is_skipped(key: str) -> bool:
        key = key[: longest + 1]
        holders = [key[: cut.start()] for cut in re.finditer(r"^|[./\[]|$", key)]
        return next(skips[name] for name in reversed(holders) if name in skips)

    return is_skipped


def _require_visible(leaves: dict[str, Any], verb: str) -> None:
    seen = {name for name, x in leaves.items() if is_array(x) or isinstance(x, Part)}
    hidden = [n for n, x in leaves.items() if n not in seen and hides_arrays(x)]
    if hidden:
        message = (
            f"{some(hidden)}, a {type(leaves[hidden[0]]).__name__}, holds arrays but is not a "
            f"PyTree, so they cannot be {verb}. Make it an eqx.Module or a plain dict, or "
            "register it with jax.tree_util."
        )
        if not seen:
            raise TypeError(message)
        warnings.warn(message, stacklevel=4)


def _require_values(name: str, held: Any) -> None:
    for x in jax.tree.leaves(held):
        if isinstance(x, Tracer | jax.ShapeDtypeStruct):
            raise TypeError(f"{name} is abstract. Call save outside jit, on real arrays.")
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            raise ValueError(f"{name} is spread over several processes. Save such runs with Orbax.")


def _take(arrays: dict[str, Any], prefix: str, but: Container[str]) -> dict[str, Any]:
    keys = [key for key in arrays if key.startswith(prefix) and key not in but]
    return {key.removeprefix(prefix): arrays.pop(key) for key in keys}


def _with_settings_of(opt: Part, saved: dict[str, Any], keys: Container[str]) -> dict[str, Any]:
    settings = setting_entries(opt)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in settings.values()):
        raise TypeError(
            'hyperparameters="current" needs their values, so `like` cannot be abstract.'
        )
    return {key: x for key, x in saved.items() if key not in keys} | settings


def _misfits(plain: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    def outline(x: Any) -> Any:
        """A Python integer may be of any size."""
        return np.asarray(0 if type(x) is int else x) if is_numeric(x) and not is_array(x) else x

    expected, found = ({name: outline(x) for name, x in side.items()} for side in (plain, saved))
    on_device = {n: x for n, x in plain.items() if isinstance(x, jax.Array | jax.ShapeDtypeStruct)}
    return list(differences(expected, found, _dtypes_fit)) or list(overflows(on_device, saved))


def _dtypes_fit(like: Any, saved: Any) -> bool:
    # A step turns Python numbers and NumPy arrays into JAX's canonical dtypes.
    may_change = like.shape == () or isinstance(like, np.ndarray)
    return saved.dtype == like.dtype or (may_change and dtype_of(saved) == dtype_of(like))


def _leaf_like(old: Any, saved: Any) -> Any:
    if not is_array(old):
        return saved.item() if is_array(saved) else saved
    saved = saved if is_array(saved) else np.asarray(saved)
    if isinstance(old, np.ndarray | np.generic):
        return saved if isinstance(old, np.ndarray) else saved[()]
    return placed_like(as_weak_as(old, copied_like(saved, old)), old)
