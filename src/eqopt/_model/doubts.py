"""Notice a model that will not train as its author may think."""

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping

import equinox as eqx
import jax

from .._math import is_array, is_inexact_array, is_numeric, is_whole, some
from .paths import Flat, Use

_MAKE_VISIBLE = "Make it an eqx.Module or a plain dict, or register it with jax.tree_util."
_DEEPEST = 6


def hides_arrays(leaf: object, is_wanted: Callable[[object], bool] = is_array) -> bool:
    """Whether an object that JAX takes for a leaf holds arrays."""
    seen, level = {}, [] if is_numeric(leaf) else [leaf]
    for _ in range(_DEEPEST):
        if any(map(is_wanted, level)):
            return True
        new = {id(x): x for x in level if id(x) not in seen and not is_numeric(x)}
        seen |= new
        level = [x for holder in new.values() for x in _contents(holder)]
    return False


def explain_absence(model: Flat) -> None:
    """An empty tree is fine, but not one whose parameters are out of sight."""
    for site, leaf in model:
        if site.holder == 0:
            raise TypeError(
                "An optimizer has no parameters of its own. Use its state, or name the "
                "values to train: init(opt, trainable='learning_rate')."
            )
        if hides_arrays(leaf, is_inexact_array):
            raise TypeError(
                f"{type(leaf).__name__} is not a PyTree, so its arrays cannot be trained. "
                + _MAKE_VISIBLE
            )


def warn_of_doubts(model: Flat, params: Collection[str], trainable: Collection[str]) -> None:
    def warn(message: str) -> None:
        warnings.warn(message, stacklevel=5)

    own = [(site, leaf) for site, leaf in model if site.use is Use.PARAMETER]
    if hidden := [site.name for site, leaf in own if hides_arrays(leaf, is_inexact_array)]:
        warn(
            f"{some(hidden)} holds arrays but is not a PyTree, so they will not be trained. "
            f"{_MAKE_VISIBLE} If they are constants, hold it in an eqx.field(static=True)."
        )
    if not params and any(is_whole(leaf) or type(leaf) is int for _, leaf in own):
        warn("There is nothing to train: the tree holds integers only. Cast them to float.")
    places: dict[int, list[str]] = {}
    for site, leaf in own:
        is_matrix = getattr(leaf, "ndim", 0) > 1 and not isinstance(leaf, jax.ShapeDtypeStruct)
        if site.name in trainable and is_matrix:
            places.setdefault(id(leaf), []).append(site.name)
    if tied := next((names for names in places.values() if len(names) > 1), None):
        warn(
            f"{some(tied)} are one array, but will be trained apart. Tie them with "
            "eqx.nn.Shared, or give each a copy if they are only meant to start alike."
        )


def _contents(holder: object) -> list[object]:
    if inspect.isroutine(holder) or inspect.isclass(holder) or inspect.ismodule(holder):
        return []
    if isinstance(holder, eqx.Module):
        return jax.tree.leaves(holder)
    if isinstance(holder, Mapping):
        return list(holder.values())
    if isinstance(holder, list | tuple | set | frozenset):
        return list(holder)
    slots = [getattr(holder, name, None) for name in getattr(type(holder), "__slots__", ())]
    return [*getattr(holder, "__dict__", {}).values(), *slots]
