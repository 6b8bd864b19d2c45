"""Shard state like its parameter, and keep parameters sharded as they came.

With Explicit mesh axes an array's type carries its sharding. With Auto axes only
concrete arrays do, so the layout remembers what it last saw on those.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import (
    NamedSharding,
    auto_axes,
    explicit_axes,
    get_abstract_mesh,
    use_abstract_mesh,
)
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from .annotations import Named, Tree
from .arrays import dtype_of, is_traced, placed_like
from .layout import Placement
from .part import AnyPart, Part
from .slot_axes import AxisMap, map_slots, mesh_axes, slot_spec


def mesh_of(tree: Any) -> Any:
    """The mesh that a tree lives on, abstract if it is traced, or None."""
    meshes = (sharding.mesh for x in jax.tree.leaves(tree) if (sharding := _sharding(x)))
    mesh = next(meshes, None)
    return None if mesh is None or mesh.manual_axes else mesh


def sharded_axes(x: Any) -> tuple:
    """Which mesh axes split which axes of `x`, as far as that can be told."""
    return _split_axes(_spec(x))


def placement_of(params: Named) -> Placement | None:
    """What a trace could not tell about `params`: their sharding over Auto axes."""
    mesh = mesh_of(params)
    if mesh is None or not mesh.auto_axes or is_traced(params):
        return None
    return Placement(mesh.shape_tuple, {name: _spec(x) for name, x in params.items()})


def built_in_place(build: Callable[[Named], AnyPart], params: Named) -> AnyPart:
    """`build(params)`, with every array sharded from the moment that it exists."""
    mesh = mesh_of(params)
    if mesh is None:
        return placed(build(params), params)

    unsharded = {n: jax.ShapeDtypeStruct(jnp.shape(x), dtype_of(x)) for n, x in params.items()}
    shardings = _shardings(jax.eval_shape(build, unsharded), params, mesh)
    if not is_traced(params):
        built = jax.jit(_as_auto(build, mesh, shardings), out_shardings=shardings)(params)
        return _remembering(built, params)
    return _as_auto(lambda params: _tied_to(params, build(params)), mesh, shardings)(params)


def placed(part: AnyPart, params: Named) -> AnyPart:
    """`part` moved to where `params` are."""
    mesh = mesh_of(params)
    if mesh is None:
        if (over := part._layout.storage.shard_over) and params and not is_traced(params):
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
    if (known := part._layout.placement) is None or not params.keys() >= known.specs.keys():
        return part
    now = placement_of(params := part._layout.pick(params))
    return part if now is None or _is_equivalent(now, known) else placed(part, params)


def _is_equivalent(a: Placement, b: Placement) -> bool:
    same_axes = (_split_axes(a.specs[name]) == _split_axes(b.specs[name]) for name in a.specs)
    return a.mesh_shape == b.mesh_shape and all(same_axes)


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
    placement = part._layout.placement
    if placement is not None and placement.mesh_shape == mesh.shape_tuple:
        update = functools.partial(_constrained, update, placement.specs)
    elif part._layout.storage.shard_over in mesh.auto_axes:
        raise TypeError(
            "To shard its state over an Auto axis, the optimizer must see where the "
            "parameters are. Outside jit, call opt = opt.shard_like(model)."
        )
    return same_shardings(update, (params, part), part, grads, params, *others)


def same_shardings(function: Callable[..., Tree], like: Tree, *args: Any) -> Tree:
    """`function(*args)`, which need not know about Explicit axes, typed as `like`."""
    mesh = mesh_of(like)
    if mesh is None:
        return function(*args)
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, P(*_spec(x))), like)
    return _as_auto(function, mesh, shardings)(*args)


def as_the_caller_sees_it(loss: Callable[[Named], Any], params: Named) -> Callable[[Named], Any]:
    """Let the user's loss, called from within an update, have its Explicit axes back."""
    mesh = mesh_of(params)
    if mesh is None or not mesh.explicit_axes:
        return loss
    specs = {name: jax.typeof(x).sharding.spec for name, x in params.items()}

    def with_explicit_axes(params: Named) -> Any:
        if not get_abstract_mesh().auto_axes:
            return loss(params)
        return explicit_axes(loss, axes=mesh.explicit_axes, in_sharding=(specs,))(params)

    return with_explicit_axes


def _as_auto(function: Callable, mesh: Any, shardings: Any) -> Callable:
    if not mesh.explicit_axes:
        return function

    def explicit_part(sharding: NamedSharding) -> P:
        return P(
            *(tuple(a for a in mesh_axes(e) if a in mesh.explicit_axes) for e in sharding.spec)
        )

    def wrapped(*args: Any) -> Any:
        with use_abstract_mesh(mesh.abstract_mesh):
            specs = jax.tree.map(explicit_part, shardings)
            return auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*args)

    return wrapped


def _constrained(
    update: Callable, specs: dict[str, tuple], part: Any, grads: Named, params: Named, *others: Any
) -> Any:
    mesh = mesh_of((params, part))
    over = part._layout.storage.shard_over

    def constrain(x: Array, spec: tuple) -> Array:
        return lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))

    def constrain_slot(x: Array, name: str, axes: AxisMap) -> Array:
        return constrain(x, slot_spec(x.shape, axes, specs[name], mesh, over))

    grads = {name: constrain(x, specs[name]) for name, x in grads.items()}
    params, part = update(part, grads, params, *others)
    params = {name: constrain(x, specs[name]) for name, x in params.items()}
    if over is None and not any(map(any, specs.values())):
        return params, part  # nothing here shards the state, so it stays where the user put it
    return params, map_slots(part, constrain_slot, lambda x: x)


def _remembering(part: AnyPart, params: Named) -> AnyPart:
    return part._with(_layout=dataclasses.replace(part._layout, placement=placement_of(params)))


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

    return map_slots(part, tie, replicate)


def _shardings(part: Part, params: Named, mesh: Any) -> Any:
    over = part._layout.storage.shard_over
    if over is not None and over not in mesh.axis_names:
        raise ValueError(
            f"Storage's shard_over is {over!r}, but the mesh has the axes {mesh.axis_names}."
        )

    def of_slot(x: Array, name: str, axes: AxisMap) -> NamedSharding:
        return NamedSharding(mesh, P(*slot_spec(x.shape, axes, _spec(params[name]), mesh, over)))

    return map_slots(part, of_slot, lambda _: NamedSharding(mesh, P()))


def _sharding(x: Any) -> NamedSharding | None:
    sharding = jax.typeof(x).sharding if is_traced(x) else getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def _spec(x: Any) -> tuple:
    sharding = _sharding(x)
    return () if sharding is None else tuple(sharding.spec)


def _split_axes(spec: tuple) -> tuple:
    return tuple((axis, mesh_axes(entry)) for axis, entry in enumerate(spec) if entry)
