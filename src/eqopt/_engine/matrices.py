"""Under a mesh, step each matrix of a matrix rule on one device.

A rule takes part through its hook `matrix_axes(slot, leaf)`. Parameters and slots are cut
into single matrices, which the rule then sees as stacks of one layer.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._math import Count, Named, Slots, squarable, times, working_dtype
from .._math.mesh import Job, divided
from .._math.types import State
from .._model.axes import Axes
from .._state.placement import mesh_of
from .fields import altered
from .leaf import Leaf, bare_copy, describe
from .stack import ages, member, tags

if TYPE_CHECKING:
    from .part import Part


def step_on_mesh(
    rule: Part, count: Count, rates: Named, grads: Named, params: Named
) -> tuple[Named, State] | None:
    """What the walk of `step_leaf` would give, or None if there is no work to divide."""
    mesh = member(rule, "matrix_axes") and mesh_of((params, grads, rule.state))
    if not mesh or mesh.size == 1 or not params:
        return None
    counts = ages(rule, count)
    leaves = {name: describe(rule, name, counts[name]) for name in params}
    views = {name: _views(rule, name, leaf, rates.get(name)) for name, leaf in leaves.items()}
    if not all(views.values()):
        return None

    state: dict[str, Any] = rule._plan.unpacked(rule.state)  # whose slots are exact
    alike = dict[Hashable, list[str]]()
    for name, leaf in leaves.items():
        kind = views[name][None].matrix_shape[1:], params[name].dtype, leaf.role, leaf.selectors
        alike.setdefault((kind, rule._plan.cohorts.get(name)), []).append(name)

    def pieces(name: str) -> tuple:
        view = views[name][None]
        rate = jnp.broadcast_to(rates.get(name, 1), view.shape).astype(params[name].real.dtype)
        slots = {slot: views[name][slot].to_matrices(x) for slot, x in state[name].items()}
        grad, param, rate = map(view.to_matrices, (grads[name], params[name], rate))
        return grad, param, slots, rate[:, 0, 0] if rates else None

    def job(names: list[str]) -> Job:
        joined = jax.tree.map(lambda *xs: jnp.concatenate(xs), *map(pieces, names))
        _, rows, cols = joined[0].shape
        one = Axes((1, rows, cols), outputs=(1,), inputs=(2,), stack=(0,), splits=(1, 1, 1))
        common = (
            bare_copy(rule, working_dtype(joined[0].dtype)),
            altered(leaves[names[0]], axes=one),
        )
        step = functools.partial(_step, "squares" in tags(rule))
        shapes = (x.shape[1:] for x in (joined[1], *joined[2].values()))
        return Job(step, common, joined, cost=sum(min(x) ** 2 * sum(x) for x in shapes))

    new, groups = {}, list(alike.values())
    for names, result in zip(groups, divided(list(map(job, groups)), mesh), strict=True):
        sizes = [views[name][None].matrix_shape[0] for name in names]
        for name, end, size in zip(names, np.cumsum(sizes), sizes, strict=True):
            param, slots = jax.tree.map(lambda x, at=slice(end - size, end): x[at], result)
            new[name] = views[name][None].from_matrices(param)
            state[name] = {slot: views[name][slot].from_matrices(x) for slot, x in slots.items()}
    return rule._layout.pick(new), rule._plan.packed(state)


def _views(rule: Part, name: str, leaf: Leaf, rate: Array | None) -> dict[str | None, Axes]:
    """The axes of the parameter, under None, and of its slots. Empty if only the walk will do."""
    specs = rule._plan.specs[name]
    views = {slot: member(rule, "matrix_axes")(slot, leaf) for slot in (None, *specs)}
    varying = {axis for axis, size in enumerate(() if rate is None else rate.shape) if size > 1}
    is_plain = not any(spec.held_as for spec in specs.values()) and 0 not in leaf.axes.shape
    return views if is_plain and all(views.values()) and varying <= set(leaf.axes.stack) else {}


@jax.jit(static_argnums=0)
def _step(squares: bool, common: tuple[Any, Leaf], piece: tuple) -> tuple[Array, Slots]:
    (rule, leaf), (*arrays, rate) = common, piece
    if rate is not None:
        rule = altered(rule, learning_rate=times(rate, rule.learning_rate))
    grad, param, state = jax.tree.map(lambda x: x[None], arrays)
    result = rule.step_leaf(squarable(grad) if squares else grad, param, state, leaf)
    return jax.tree.map(lambda x: x[0], result)
