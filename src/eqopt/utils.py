"""Small helpers for writing losses, models and rules."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped

from ._math import (
    Tensor,
    Tree,
    is_complex,
    is_traced,
    promoted,
    raise_if_any,
    safe_sqrt,
    working_dtype,
)
from ._math.shapes import broadcasts_to
from ._model.paths import Flat

__all__ = [
    "MultiNormalDiagFromLogScale",
    "canonicalize_dtype",
    "extract_fns_kwargs",
    "multi_normal",
    "safe_sqrt",
    "scale_gradient",
    "set_diags",
    "tile_second_to_last_dim",
]


def scale_gradient(tree: Tree, scale: ArrayLike) -> Tree:
    """`tree` itself, with derivatives through it multiplied by `scale`.

    It works in forward and reverse mode. A scale of 0 is `stop_gradient`, and so blocks
    infinite and NaN derivatives too.

    Args:
        tree: Any PyTree. Leaves that have no derivative pass through.
        scale: A real number, or an array that broadcasts to the shape of every leaf. It may
            be traced, and gets no derivative itself.

    Example:
        ```python
        def reversed_loss(model):
            return loss_fn(eqopt.utils.scale_gradient(model, -1.0), batch)
        ```
    """
    if not eqx.is_array_like(scale) or jnp.iscomplexobj(scale):
        raise TypeError(f"scale must be a real number or array, not {scale!r}.")
    flat, shape = Flat(tree), np.shape(scale)
    arrays = [(site, leaf) for site, leaf in flat if eqx.is_inexact_array(leaf)]
    misfits = [(site, x) for site, x in arrays if not broadcasts_to(shape, x.shape)]
    raise_if_any(
        f"A scale of shape {shape} does not broadcast to every leaf",
        (f"{site.name}: shape {x.shape}" for site, x in misfits),
        "Pass a scalar, or scale these leaves separately.",
    )
    if not is_traced(scale) and not np.any(np.asarray(scale)):
        return flat.rebuild({site.path: lax.stop_gradient(x) for site, x in arrays})
    factor = lax.stop_gradient(jnp.asarray(scale))
    return flat.rebuild({site.path: _scaled_identity(jnp.asarray(x), factor) for site, x in arrays})


@jax.custom_jvp
def _scaled_identity(x: Tensor, scale: Array) -> Tensor:
    return x


@_scaled_identity.defjvp
def _scaled_identity_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x, scale = primals
    x_tangent, _ = tangents
    dtype = working_dtype(x.dtype)
    scale = jnp.broadcast_to(scale.astype(dtype), x.shape)
    tangent = jnp.where(scale == 0, 0, scale * x_tangent.astype(dtype))
    return _scaled_identity(*primals), tangent.astype(x.dtype)


class MultiNormalDiagFromLogScale(eqx.Module):
    """Independent normal variables with mean `loc` and standard deviation `exp(log_scale)`.

    `multi_normal` makes one.
    """

    loc: ArrayLike
    log_scale: ArrayLike

    def __check_init__(self) -> None:
        _broadcast_shapes(loc=np.shape(self.loc), log_scale=np.shape(self.log_scale))

    @property
    def params(self) -> tuple[ArrayLike, ArrayLike]:
        """`(loc, log_scale)` as they were given."""
        return self.loc, self.log_scale

    @property
    def param_shape(self) -> tuple[int, ...]:
        """The shape of one sample: that of `loc` and `log_scale`, broadcast together."""
        return np.broadcast_shapes(np.shape(self.loc), np.shape(self.log_scale))

    def sample(self, shape: Sequence[int], key: PRNGKeyArray) -> Float[Array, "..."]:
        """Samples of shape `(*shape, *param_shape)`, differentiable in the parameters."""
        loc, log_scale = _floats_of_shape((*shape, *self.param_shape), *self.params)
        return loc + jnp.exp(log_scale) * jax.random.normal(key, loc.shape, loc.dtype)

    def log_prob(self, x: ArrayLike) -> Float[Array, "..."]:
        """The log density at `x`, summed over the parameter axes, which come last."""
        shape = _broadcast_shapes(x=np.shape(x), param_shape=self.param_shape)
        x, loc, log_scale = _floats_of_shape(shape, x, *self.params)
        score = (x - loc) * jnp.exp(-log_scale)
        densities = -(score**2 + math.log(2 * math.pi)) / 2 - log_scale
        return jnp.sum(densities, range(-len(self.param_shape), 0))


def multi_normal(loc: ArrayLike, log_scale: ArrayLike) -> MultiNormalDiagFromLogScale:
    """A normal distribution with a diagonal covariance, from its mean and log deviation.

    Raises:
        ValueError: The two shapes do not broadcast.

    Example:
        ```python
        normal = eqopt.utils.multi_normal(jnp.zeros(3), 0.0)
        densities = normal.log_prob(normal.sample((10,), jax.random.key(0)))
        ```
    """
    return MultiNormalDiagFromLogScale(loc, log_scale)


def set_diags(a: ArrayLike, new_diags: ArrayLike) -> Shaped[Array, "n d d"]:
    """Replace the diagonal of each matrix by a row of `new_diags`.

    The result has the dtype of `a`, unless that would drop fractions or imaginary parts.

    Args:
        a: Matrices, of shape `(n, d, d)`.
        new_diags: Their diagonals, of shape `(n, d)`.

    Example:
        ```python
        hollow = eqopt.utils.set_diags(jnp.ones((2, 3, 3)), jnp.zeros((2, 3)))
        ```
    """
    a, new_diags = jnp.asarray(a), jnp.asarray(new_diags)
    if a.ndim != 3:
        raise ValueError(f"Expected `a` to have shape (n, d, d), but found {a.shape}.")
    n, d, _ = a.shape
    _check_shape("a", a, (n, d, d))
    _check_shape("new_diags", new_diags, (n, d))
    # A Python number promotes by its kind alone, not by its width.
    dtype = a.dtype
    if is_complex(new_diags.dtype):
        dtype = promoted(a, 0j)
    elif jnp.issubdtype(new_diags.dtype, jnp.floating):
        dtype = promoted(a, 0.0)
    on_diagonal = jnp.eye(d, dtype=bool)[None]
    return jnp.where(on_diagonal, new_diags.astype(dtype)[..., None], a.astype(dtype))


def tile_second_to_last_dim(a: ArrayLike) -> Shaped[Array, "*batch d d"]:
    """Repeat `a` along a new last axis, as long as its last one: `result[..., i]` is `a`.

    Example:
        ```python
        tiled = eqopt.utils.tile_second_to_last_dim(jnp.ones((2, 3)))  # shape (2, 3, 3)
        ```
    """
    a = jnp.asarray(a)
    if a.ndim == 0:
        raise ValueError("Expected `a` to have at least one axis, but found shape ().")
    return jnp.broadcast_to(a[..., None], (*a.shape, a.shape[-1]))


def canonicalize_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    """The dtype that JAX uses for `dtype`, which depends on `jax_enable_x64`; None stays None."""
    return None if dtype is None else np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def extract_fns_kwargs(
    fns: Iterable[Callable[..., Any]], kwargs: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Distribute keyword arguments among functions, by the names in their signatures.

    A keyword goes to every function that names it; a `**kwargs` parameter does not count.

    Returns:
        A list with each function's keywords, and the keywords that none of them takes.

    Example:
        ```python
        (mine,), rest = eqopt.utils.extract_fns_kwargs([lambda x, y: x], {"y": 1, "z": 2})
        assert (mine, rest) == ({"y": 1}, {"z": 2})
        ```
    """
    shares, rest = [], dict(kwargs)
    for names in map(_keywords, fns):
        shares.append({key: x for key, x in kwargs.items() if key in names})
        rest = {key: x for key, x in rest.items() if key not in names}
    return shares, rest


def _check_shape(name: str, x: Array, expected: tuple[int, ...]) -> None:
    if x.shape != expected:
        raise ValueError(f"Expected `{name}` to have shape {expected}, but found {x.shape}.")


def _keywords(function: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _broadcast_shapes(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        both = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"Incompatible shapes for broadcasting: {both}.") from None


def _floats_of_shape(shape: tuple[int, ...], *values: ArrayLike) -> list[Array]:
    arrays = [jnp.asarray(x) for x in values]
    dtype = promoted(*arrays, 0.0)
    return [jnp.broadcast_to(x.astype(dtype), shape) for x in arrays]
