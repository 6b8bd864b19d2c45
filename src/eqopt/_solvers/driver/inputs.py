"""Read and check the start and the bounds that `minimize` and `fit` are given."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from ..._math import (
    Named,
    dtype_of,
    is_array,
    is_numeric,
    is_python_float,
    is_traced,
    show,
    some,
    widened,
)
from ..._math.bounds import Bounds, widest
from ..._math.shapes import broadcasts_to
from ..._model.catalogue import Catalogue
from ..._model.layout import Layout
from ..._model.paths import Flat, Site, Use
from ..._model.selectors import as_pairs
from ...projections import Box
from .scipy_habits import FIT_ORDER

IntervalLike: TypeAlias = tuple[ArrayLike | None, ArrayLike | None]
BoundsLike: TypeAlias = Mapping[Any, IntervalLike] | Sequence[tuple[Any, IntervalLike]] | None


def check_is_floating(model: Flat, layout: Layout) -> None:
    """Raise for a number that cannot train, since it would come back as if it were optimal."""
    integers = [site.name for site, leaf in model if _is_integer_outside_modules(site, leaf)]
    if integers:
        raise TypeError(
            f"The start holds integers, which cannot be trained: {some(integers)}. Write them as "
            "floats, as in 1.0, or pass them to the loss through args=."
        )
    # A module's own floats, such as a dropout rate, are settings, unless nothing else could train.
    floats = [site for site, _ in model if site.path in layout.constants]
    are_settings = all(map(_is_in_module, floats)) and bool(layout.parameters)
    if floats and not are_settings:
        names = [site.name for site in floats]
        raise TypeError(
            f"In a tree with modules only arrays are trained, and these are Python floats: "
            f"{some(names)}. Make each an array, as in jnp.array(1.0), or use eqopt.fit."
        )


def with_floating_numbers(start: PyTree) -> Flat:
    """The start, in which every number that `fit` should vary is a floating-point array."""
    model = Flat(start)
    changes = {}
    for site, leaf in model:
        if _is_integer_outside_modules(site, leaf):
            changes[site.path] = leaf.astype(float) if is_array(leaf) else np.asarray(leaf, float)
        elif site.use is Use.PARAMETER and is_python_float(leaf):
            changes[site.path] = np.asarray(leaf)
        elif site.use is Use.PARAMETER and hasattr(leaf, "to_numpy"):
            raise TypeError(
                f"The start holds a {type(leaf).__name__}, whose numbers would not be fitted. "
                f"Convert it with .to_dict() or .to_numpy(). {FIT_ORDER}"
            )
    return Flat(model.rebuild(changes)) if changes else model


def _is_integer_outside_modules(site: Site, leaf: Any) -> bool:
    if _is_in_module(site) or site.use is not Use.PARAMETER:
        return False
    if not is_array(leaf):
        return type(leaf) is int
    is_raw_key = leaf.dtype == np.uint32 and leaf.shape[-1:] == (2,)
    return jnp.issubdtype(leaf.dtype, jnp.integer) and not is_raw_key


def _is_in_module(site: Site) -> bool:
    def is_module(cls: type) -> bool:
        return issubclass(cls, eqx.Module) or hasattr(cls, "sow")  # the latter is Flax's

    return site.box is not None or any(map(is_module, site.ancestors))


class Interval(NamedTuple):
    """The bounds of one parameter, as the user gave them."""

    lower: Any
    upper: Any


def read_bounds(bounds: BoundsLike, model: Flat, layout: Layout) -> dict[str, Interval]:
    """The bounds by name. If several selectors pick a parameter, all their bounds apply."""
    intervals: dict[str, Interval] = {}
    if isinstance(bounds, tuple | list) and not all(map(_starts_with_selector, bounds)):
        raise TypeError(
            'bounds must be a dict by name, as in {"rate": (0, None)}. To give every parameter '
            'the same bounds, write {"*": (lower, upper)}.'
        )
    for selector, pair in as_pairs(bounds, "bounds"):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"bounds: {show(selector)} needs a pair (lower, upper), with None for an open "
                f"side, not {show(pair)}."
            )
        lower, upper = pair
        given = Interval(_as_array(lower, if_none=-np.inf), _as_array(upper, if_none=np.inf))
        catalogue = Catalogue(model, layout.parameters, layout.aliases)
        for name in catalogue.select(selector, "bounds", required=True):
            intervals[name] = _intersection(intervals[name], given) if name in intervals else given

    start = layout.read(model)
    for name, interval in intervals.items():
        _check_interval(name, interval, start[name])
    return {
        name: _rounded_inward(interval)
        for name, interval in intervals.items()
        if name in layout.trainable
    }


def _starts_with_selector(item: object) -> bool:
    """It does not in SciPy's forms, `(lowers, uppers)` and `[(lower, upper), ...]`."""
    if not isinstance(item, tuple | list) or not item:
        return False
    return not (item[0] is None or is_numeric(item[0]))


def _rounded_inward(interval: Interval) -> Interval:
    """Round inward to JAX's precision. jit would round to the nearest, which may be outside."""
    box = Box(*interval)._canonical()
    return Interval(box.lower, box.upper)


def as_box(intervals: Mapping[str, Interval], params: Named) -> Bounds:
    """The bounds in the shapes of the parameters, rounded inward to their dtypes."""
    box = {}
    for name, interval in intervals.items():
        dtypes = {name: params[name].dtype}
        ends = widest({name: widened(params[name])})
        box[name] = tuple(Box(*interval).project(end, dtypes)[name] for end in ends)
    return box


def _as_array(bound: Any, if_none: float) -> Any:
    if is_traced(bound):
        return jnp.asarray(bound, float)
    return np.asarray(if_none if bound is None else bound, np.float64)


def _intersection(first: Interval, second: Interval) -> Interval:
    xp = jnp if is_traced((first, second)) else np
    return Interval(xp.maximum(first.lower, second.lower), xp.minimum(first.upper, second.upper))


def _check_interval(name: str, interval: Interval, start: Any) -> None:
    shape = np.shape(start)
    for end in interval:
        if not broadcasts_to(end.shape, shape):
            raise ValueError(f"bounds: {name} has the shape {shape}, but a bound has {end.shape}.")
    if is_traced(interval):
        return
    if not np.all(interval.lower <= interval.upper):
        raise ValueError(
            f"bounds: {name} needs lower <= upper, not {interval.lower} and {interval.upper}."
        )
    if is_traced(start):
        return  # a traced start cannot be checked, so `minimize` moves it inside
    start = np.asarray(start, dtype_of(start))
    parts = (start.real, start.imag) if np.iscomplexobj(start) else (start,)
    with np.errstate(over="ignore"):
        lower, upper = (end.astype(parts[0].dtype) for end in interval)
    if any(np.any((part < lower) | (part > upper)) for part in parts):
        raise ValueError(
            f"{name} starts at {start}, outside its bounds of {interval.lower} to "
            f"{interval.upper}. Move the start, or widen the bounds."
        )
