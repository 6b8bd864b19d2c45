"""The small problem that the checks train on, and ways to step through it."""

from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._base import Role
from .._losses.least_squares import LeastSquares
from .._math import Scalar, abs2, is_complex, total, widened
from .._model.paths import Flat
from .._protocol.nesting import having

STEPS = 6  # enough for an accumulation or a lookahead to complete

Pick: TypeAlias = Callable[[PyTree], PyTree]
"""Picks what the loss depends on."""


def array(*shape: int, dtype: Any = np.float32, seed: int = 0) -> Array:
    real, imaginary = np.random.default_rng(seed).uniform(0.6, 1.4, (2, *shape))
    return jnp.asarray(np.asarray(real + 1j * imaginary if is_complex(dtype) else real, dtype))


def init(template: Any, params: PyTree, **options: Any) -> Any:
    """`template.init`, with the bare arrays declared: no usual role, and `(..., out, in)`."""
    model = Flat(params)
    bare = {s.name: x for s, x in model if model.is_floating(x) and s.owner.layer is None}
    axes = {name: "... out in" for name, x in bare.items() if np.ndim(x) > 1}
    return template.init(params, roles=dict.fromkeys(bare, Role.OTHER), axes=axes, **options)


def whole(params: PyTree) -> PyTree:
    return params


def residuals(params: PyTree) -> list[Array]:
    """The residuals of a quadratic bowl around 0.25, whose curvature differs for each element."""

    def scaled(x: Array) -> Array:
        curvature = np.linspace(0.5, 1, x.size).reshape(x.shape)
        return (x - 0.25) * np.sqrt(curvature).astype(x.dtype)

    return [scaled(widened(x)) for x in jax.tree.leaves(params) if eqx.is_inexact_array(x)]


def loss(params: PyTree) -> Scalar:
    # Like a real loss it never reaches 0, where a step of loss / |gradient|^2 is undefined.
    return total(jnp.sum(abs2(x)) for x in residuals(params)) + 1e-20


def loss_for(opt: Any, pick: Pick = whole) -> Callable[[PyTree], Scalar]:
    if having(opt, "residuals"):
        return LeastSquares(lambda params: (residuals(pick(params)), np.float32(1e-10)))
    return lambda params: loss(pick(params))


def advance(params: PyTree, opt: Any, pick: Pick = whole) -> tuple[PyTree, Any]:
    """Take one step, by `descend` if the optimizer needs more than the gradient."""
    if having(opt, "uses_loss", "value", "hvp"):
        return opt.descend(loss_for(opt, pick), params)[:2]
    return opt.step(eqx.filter_grad(loss_for(opt, pick))(params), params)


def train(params: PyTree, opt: Any, steps: int = STEPS, pick: Pick = whole) -> tuple[PyTree, Any]:
    """Take some steps. Runs of any length share one compiled loop."""
    return _loop(params, opt, np.array(steps, np.int32), pick)


@eqx.filter_jit
def _loop(params: PyTree, opt: Any, steps: Any, pick: Pick) -> tuple[PyTree, Any]:
    arrays, rest = eqx.partition(params, eqx.is_array)

    def step(_: Array, carry: tuple) -> tuple:
        arrays, opt = carry
        params, opt = advance(eqx.combine(arrays, rest), opt, pick)
        return eqx.filter(params, eqx.is_array), opt

    arrays, opt = jax.lax.fori_loop(0, steps, step, (arrays, opt))
    return eqx.combine(arrays, rest), opt


def require(holds: Any, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def require_close(found: PyTree, expected: PyTree, what: str, tolerance: float = 1e-5) -> None:
    pairs = zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True)
    for (path, a), b in pairs:
        gap = np.max(np.abs(np.asarray(a, complex) - np.asarray(b, complex)), initial=0)
        require(gap <= tolerance, f"{what}: {jax.tree_util.keystr(path)} is off by {gap:.1e}")
