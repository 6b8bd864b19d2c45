"""Shard state like its parameter, and keep parameters sharded as they came."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from .._math import Named, dtype_of, is_traced, placed_like
from .._state.placement import (
    AxisMap,
    as_auto,
    mesh_of,
    placement_of,
    same_shardings,
    slot_spec,
    spec_of,
)
from .fields import altered
from .stack import children, map_parts

if TYPE_CHECKING:
    from .part import AnyPart, Part


def built_in_place(build: Callable[[Named], AnyPart], params: Named) -> AnyPart:
    """`build(params)`, with every array sharded from the moment that it exists."""
    mesh = mesh_of(params)
    if mesh is None:
        return placed(build(params), params)

    unsharded = {n: jax.ShapeDtypeStruct(jnp.shape(x), dtype_of(x)) for n, x in params.items()}
    shardings = _shardings(jax.eval_shape(build, unsharded), params, mesh)
    if not is_traced(params):
        built = jax.jit(as_auto(build, mesh, shardings), out_shardings=shardings)(params)
        return _remembering(built, params)
    return as_auto(lambda params: _tied_to(params, build(params)), mesh, shardings)(params)


def placed(part: AnyPart, params: Named) -> AnyPart:
    """`part` moved to where `params` are."""
    mesh = mesh_of(params)
    if mesh is None:
        if (over := part._plan.storage.shard_over) and params and not is_traced(params):
            raise ValueError(
                f"Storage's shard_over is {over!r}, but the parameters are on no mesh. "
                "Place them first, as with eqx.filter_shard(model, NamedSharding(mesh, P()))."
            )
        part = placed_like(part, next(iter(params.values()), None))
    elif not is_traced(params):
        part = jax.device_put(part, _shardings(part, params, mesh))
    elif mesh.explicit_axes:
        part = jax.reshard(part, _shardings(part, params, mesh))
    return _remembering(part, params)


def following(part: AnyPart, params: Named) -> AnyPart:
    """Outside jit it can be seen that a model has moved since `init`, so move along."""
    if (known := part._plan.placement) is None or not params.keys() >= known.specs.keys():
        return part
    now = placement_of(params := part._layout.pick(params))
    return part if now is None or now.is_equivalent(known) else placed(part, params)


def keeping_shardings(
    update: Callable[..., tuple[Named, AnyPart]],
    part: AnyPart,
    grads: Named,
    params: Named,
    *others: Any,
) -> tuple[Named, AnyPart]:
    """Run `update` with XLA choosing all shardings but those of its results."""
    mesh = mesh_of((params, part))
    if mesh is None:
        return update(part, grads, params, *others)
    placement = part._plan.placement
    if placement is not None and placement.mesh_shape == mesh.shape_tuple:
        update = functools.partial(_constrained, update, placement.specs)
    elif part._plan.storage.shard_over in mesh.auto_axes:
        raise TypeError(
            "To shard its state over an Auto axis, the optimizer must see where the "
            "parameters are. Outside jit, call opt = opt.shard_like(model)."
        )
    return same_shardings(update, (params, part), part, grads, params, *others)


def _constrained(
    update: Callable, specs: dict[str, tuple], part: Any, grads: Named, params: Named, *others: Any
) -> Any:
    mesh = mesh_of((params, part))
    over = part._plan.storage.shard_over

    def constrain(x: Array, spec: tuple) -> Array:
        return lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))

    def constrain_slot(x: Array, name: str, axes: AxisMap) -> Array:
        return constrain(x, slot_spec(x.shape, axes, specs[name], mesh, over))

    grads = {name: constrain(x, specs[name]) for name, x in grads.items()}
    params, part = update(part, grads, params, *others)
    params = {name: constrain(x, specs[name]) for name, x in params.items()}
    if over is None and not any(map(any, specs.values())):
        return params, part  # nothing here shards the state, so it stays where the user put it
    return params, _map_arrays(part, constrain_slot, lambda x: constrain(x, ()) if x.ndim else x)


def _remembering(part: AnyPart, params: Named) -> AnyPart:
    return altered(part, _plan=dataclasses.replace(part._plan, placement=placement_of(params)))


def _tied_to(params: Named, part: AnyPart) -> AnyPart:
    """Make fresh state depend on its parameter, which is all that XLA can go by."""
    mesh = mesh_of(params)
    never, *_ = lax.optimization_barrier((jnp.array(False), params))

    def tie(x: Array, name: str, axes: AxisMap) -> Array:
        param = params[name]
        axes = tuple(
            a if a is not None and n == param.shape[a] else None
            for n, a in zip(x.shape, axes, strict=True)
        )
        trace = jnp.any(param != 0, [a for a in range(param.ndim) if a not in axes])
        trace = jnp.expand_dims(trace, [i for i, a in enumerate(axes) if a is None])
        return jnp.where(never & trace, jnp.ones_like(x), x)

    def replicate(x: Array) -> Array:
        return lax.with_sharding_constraint(
            jnp.where(never, jnp.ones_like(x), x), NamedSharding(mesh, P())
        )

    return _map_arrays(part, tie, replicate)


def _shardings(part: Part, params: Named, mesh: Any) -> Any:
    over = part._plan.storage.shard_over
    if over is not None and over not in mesh.axis_names:
        raise ValueError(
            f"Storage's shard_over is {over!r}, but the mesh has the axes {mesh.axis_names}."
        )

    def of_slot(x: Array, name: str, axes: AxisMap) -> NamedSharding:
        return NamedSharding(mesh, P(*slot_spec(x.shape, axes, spec_of(params[name]), mesh, over)))

    return _map_arrays(part, of_slot, lambda _: NamedSharding(mesh, P()))


def _map_arrays(
    outermost: AnyPart, on_slot: Callable[[Any, str, AxisMap], Any], on_other: Callable[[Any], Any]
) -> AnyPart:
    def map_part(prefix: str, part: Part) -> Part:
        def on_buffer(slot: str, names: tuple[str, ...], held: Any) -> Any:
            axes = (None,) * (len(names) > 1) + part._plan.specs[names[0]][slot].axes
            return jax.tree.map(lambda x: on_slot(x, names[0], axes), held)

        state = {
            slot: {key: on_buffer(slot, part._plan.buffers[key], x) for key, x in held.items()}
            for slot, held in part.state.items()
        }
        remainder = {n: on_slot(x, n, tuple(range(x.ndim))) for n, x in part._remainder.items()}
        done = set(map(id, children(part).values()))
        rest = jax.tree.map(
            lambda x: x if id(x) in done else on_other(x),
            altered(part, state={}, _remainder={}),
            is_leaf=lambda x: id(x) in done,
        )
        return altered(rest, state=state, _remainder=remainder)

    return map_parts(outermost, map_part)
