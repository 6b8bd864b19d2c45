"""Arithmetic on whole models and their gradients, unfiltered.

These functions see the same parameters as an optimizer: floating and complex arrays, and
Python floats in a tree without modules. Other leaves are left out of sums and pass through
unchanged, except where noted; a tree of integers alone is read as floats.
Trees that do not match are a `TypeError`; nothing broadcasts.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Inexact, PRNGKeyArray, PyTree

from ._math import (
    Named,
    Scalar,
    Tree,
    countable,
    dtype_of,
    is_array,
    is_complex,
    is_whole,
    numerics,
    promoted,
    raise_if_any,
    working_dtype,
)
from ._model.mismatch import DtypeRule, differences, same_kind
from ._model.paths import Flat, Use
from ._model.survey import Declarations, survey
from ._protocol.hyper import Domain

__all__ = [
    "add_scalar_mul",
    "cast",
    "clip_grads",
    "l2_norm",
    "random_like",
    "vdot",
    "where",
    "zeros_like",
]

_LIMIT = Domain(at_least=0, at_most=math.inf)
_FIX = "Pass two trees with the same leaves in the same places, such as a model and its gradient."


def l2_norm(tree: PyTree) -> Scalar:
    """The joint L2 norm of all parameters, in at least float32.

    Squaring neither overflows nor underflows, and the derivative at zero is zero.

    Example:
        ```python
        size = eqopt.tree.l2_norm(grads)
        ```
    """
    return _global_norm(list(_Parameters(countable(tree)).named.values()))


def clip_grads(tree: Tree, max_norm: ArrayLike) -> Tree:
    """`tree`, scaled down if necessary so that its `l2_norm` is at most `max_norm`.

    That holds for any input, as differential privacy needs. If some entries are infinite, they
    alone give the direction, and a NaN counts as zero. To notice such a gradient, take its
    `l2_norm` first. `ClipByGlobalNorm` leaves it non-finite instead, so that `SkipNonFinite` can
    detect it.

    Example:
        ```python
        grads = eqopt.tree.clip_grads(grads, 1.0)
        ```
    """
    limit = _LIMIT.convert(_scalar("clip_grads", "max_norm", max_norm))
    _LIMIT.check("max_norm", limit)
    params = _Parameters(countable(tree))
    return params.write(_clipped(params.named, limit))


def add_scalar_mul(a: Tree, scalar: ArrayLike, b: PyTree) -> Tree:
    """`a + scalar * b`, in the structure and dtypes of `a`.

    Where `a` holds `None` so does the result, whatever `b` holds there.

    Example:
        ```python
        model = eqopt.tree.add_scalar_mul(model, -0.1, grads)
        ```
    """
    factor = jnp.asarray(_scalar("add_scalar_mul", "scalar", scalar))
    params = _Parameters(countable(a))
    others = params.matching("add_scalar_mul", _without_gaps_of(a, b), _can_hold)
    raise_if_any(
        "add_scalar_mul cannot add a complex multiple to a real array",
        (name for name, spec in params.specs.items() if not _can_hold(spec, factor)),
        "Cast the first tree to a complex dtype.",
    )
    return params.write(_added(params.named, factor, others))


def vdot(a: PyTree, b: PyTree) -> Inexact[Array, ""]:
    """The inner product of two trees, in at least float32.

    As in `jnp.vdot`, `a` is conjugated, and the result is complex if any parameter is.

    Example:
        ```python
        alignment = eqopt.tree.vdot(model, grads)
        ```
    """
    params, b = _Parameters(countable(a)), countable(b)
    return _inner_product(params.named, params.matching("vdot", b, _is_inexact))


def random_like(
    key: PRNGKeyArray, tree: Tree, sampler: Callable[..., Array] = jax.random.normal
) -> Tree:
    """`tree` with an independent `sampler(key, shape, dtype)` in place of each parameter.

    Example:
        ```python
        direction = eqopt.tree.random_like(jax.random.key(0), model)
        ```
    """
    params = _Parameters(tree)
    keys = dict(zip(params.named, jax.random.split(key, len(params.named)), strict=True))

    def draw(key: PRNGKeyArray, leaf: Any) -> Array:
        zeros = jnp.zeros_like(leaf, dtype_of(leaf))  # adding them gives the sample its sharding
        return zeros + sampler(key, zeros.shape, zeros.dtype)

    return params.write({name: draw(keys[name], x) for name, x in params.named.items()})


def zeros_like(tree: Tree) -> Tree:
    """`tree` with zeros in place of each parameter.

    Integer and boolean arrays are zeroed too, so that you can reset a dict of running totals and
    counts. Those inside a module stay as they are, so a model keeps its masks and indices.

    Example:
        ```python
        total = eqopt.tree.zeros_like(grads)
        ```
    """
    params = _Parameters(tree)
    changes = {
        site.path: jnp.zeros_like(leaf, dtype_of(leaf))
        for site, leaf in params.flat
        if is_whole(leaf) and site.use is Use.PARAMETER and not _has_module(site.ancestors)
    }
    flat = Flat(params.flat.rebuild(changes)) if changes else params.flat
    zeros = {name: jnp.zeros_like(x, dtype_of(x)) for name, x in params.named.items()}
    return params.layout.write(flat, zeros)


def cast(tree: Tree, dtype: DTypeLike | None) -> Tree:
    """`tree` with its parameters in `dtype`, or as it is for `None`.

    Integer arrays keep their dtype. Under a real `dtype`, complex parameters stay complex,
    at the nearest width.

    Example:
        ```python
        model = eqopt.tree.cast(model, jnp.bfloat16)
        ```
    """
    if dtype is None:
        return tree
    params = _Parameters(tree)
    complex_dtype = promoted(np.dtype(dtype), np.complex64)
    return params.write(
        {
            name: jnp.asarray(x, complex_dtype if is_complex(dtype_of(x)) else dtype)
            for name, x in params.named.items()
        }
    )


def where(condition: ArrayLike, a: Tree, b: Tree) -> Tree:
    """`a` if the scalar `condition` holds, and `b` otherwise. It may be traced.

    It chooses between all arrays, integers and keys included, so it works on optimizers too.
    Functions and other leaves that are not numbers come from `a`.

    Example:
        ```python
        stepped = eqopt.tree.add_scalar_mul(model, -0.1, grads)
        model = eqopt.tree.where(loss_fn(stepped, batch) < loss_fn(model, batch), stepped, model)
        ```
    """
    condition = jnp.asarray(_scalar("where", "condition", condition)).astype(bool)
    first, second = Flat(a), Flat(b)
    xs, ys = (
        {site.name: leaf for site, leaf in flat if eqx.is_array_like(leaf)}
        for flat in (first, second)
    )
    shapes = {name: jax.ShapeDtypeStruct(np.shape(x), dtype_of(x)) for name, x in xs.items()}
    raise_if_any("The trees given to where differ", differences(shapes, ys, same_kind), _FIX)

    def choose(x: Any, y: Any) -> Any:
        if not (is_array(x) or is_array(y)) and x == y:
            return x  # a module's options must stay Python values
        with jax.numpy_dtype_promotion("standard"):
            return jnp.where(condition, x, y)

    return first.rebuild({s.path: choose(x, ys[s.name]) for s, x in first if s.name in xs})


class _Parameters:
    """The parameters of one tree, by name."""

    def __init__(self, tree: PyTree):
        self.flat = Flat(tree)
        self.layout, _ = survey(self.flat, Declarations())
        self.specs, self.named = self.layout.parameters, self.layout.read(self.flat)

    def matching(self, function: str, other: PyTree, dtypes_fit: DtypeRule) -> Named:
        """The parameters of `other`, which must have the same places and shapes."""
        flat = Flat(other)
        # They could be copies of one value, or shares of a gradient that have to be added up.
        raise_if_any(
            f"The first tree given to {function} shares a Flax variable between places where the "
            "second has separate arrays",
            self.layout.split_in(flat),
            "For a gradient, use nnx.grad, which adds up the places. For a copy, use nnx.clone.",
        )
        named = self.layout.read(flat)
        lines = differences(self.specs, named, dtypes_fit)
        raise_if_any(f"The trees given to {function} differ", lines, _FIX)
        return named

    def write(self, named: Named) -> Any:
        return self.layout.write(self.flat, named)


_global_norm = jax.jit(numerics.global_norm, inline=True)


@jax.jit(inline=True)
def _clipped(named: Named, limit: Scalar) -> Named:
    widened = {name: x.astype(working_dtype(x.dtype)) for name, x in named.items()}
    clipped, _ = numerics.with_global_norm_at_most(_made_finite(widened, limit), limit)
    return {name: x.astype(named[name].dtype) for name, x in clipped.items()}


def _made_finite(named: Named, limit: Scalar) -> Named:
    """The arrays without NaNs. If any entry is infinite, those entries alone remain, at `limit`."""
    has_infinity = ~numerics.all_finite(jnp.where(jnp.isnan(x), 0, x) for x in named.values())

    def made_finite(x: Array) -> Array:
        if is_complex(x.dtype):
            return jax.lax.complex(made_finite(x.real), made_finite(x.imag))
        direction = jnp.where(jnp.isinf(x), jnp.sign(x) * limit.astype(x.dtype), 0)
        finite = jnp.where(has_infinity, direction, jnp.where(jnp.isnan(x), 0, x))
        return jnp.where(limit == jnp.inf, x, finite)

    return {name: made_finite(x) for name, x in named.items()}


@jax.jit(inline=True)
def _added(xs: Named, factor: Array, ys: Named) -> Named:
    def add(x: Array, y: Array) -> Array:
        dtype = working_dtype(x.dtype)
        return (x.astype(dtype) + factor.astype(dtype) * y.astype(dtype)).astype(x.dtype)

    return {name: add(x, ys[name]) for name, x in xs.items()}


@jax.jit(inline=True)
def _inner_product(xs: Named, ys: Named) -> Array:
    dtype = promoted(np.float32, *(x.dtype for x in (*xs.values(), *ys.values())))
    terms = (jnp.sum(jnp.conj(xs[name].astype(dtype)) * ys[name].astype(dtype)) for name in xs)
    return sum(terms, jnp.zeros((), dtype))


def _scalar(function: str, name: str, value: Any) -> Any:
    if not eqx.is_array_like(value) or np.shape(value) != ():
        found = f"shape {value.shape}" if is_array(value) else f"a {type(value).__name__}"
        raise TypeError(f"The {name} of {function} must be a scalar, but found {found}.")
    return value


def _without_gaps_of(template: PyTree, tree: PyTree) -> PyTree:
    """`tree` with `None` wherever `template` has it."""
    leaves = jtu.tree_leaves_with_path(template, is_leaf=lambda x: x is None)
    gaps = {path for path, leaf in leaves if leaf is None}

    def keep(path: tuple, leaf: Any) -> Any:
        return None if any(path[:depth] in gaps for depth in range(len(path) + 1)) else leaf

    return jtu.tree_map_with_path(keep, tree) if gaps else tree


def _is_inexact(expected: Any, found: Any) -> bool:
    return jnp.issubdtype(dtype_of(found), jnp.inexact)


def _can_hold(expected: Any, found: Any) -> bool:
    return is_complex(expected.dtype) or not is_complex(dtype_of(found))


def _has_module(classes: Iterable[type]) -> bool:
    return any(issubclass(cls, eqx.Module) for cls in classes)
