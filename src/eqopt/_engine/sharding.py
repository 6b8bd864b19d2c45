"""Shard state like its parameter, and keep the parameters' sharding through an update."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from .._devices.placement import (
    as_auto,
    mesh_of,
    placement_of,
    same_shardings,
    slot_spec,
    spec_of,
)
from .._math import Named, dtype_of, is_traced, placed_like
from .._protocol.component import AnyComponent, Component, setup_of, with_setup
from .._protocol.fields import altered
from .._protocol.nesting import children, map_components
from .._state.plan import AxisMap

Update = Callable[[Any, tuple[Named, Any]], tuple[Named, Any]]
"""Takes a step's inputs and `(params, optimizer)`, and returns the new pair."""


def built_in_place(build: Callable[[Named], AnyComponent], params: Named) -> AnyComponent:
    """`build(params)`, with each array created on its devices, and never whole on one of them."""
    mesh = mesh_of(params)
    if mesh is None:
        return placed(build(params), params)

    outlines = {name: jax.ShapeDtypeStruct(jnp.shape(x), dtype_of(x)) for name, x in params.items()}
    shardings = _shardings(jax.eval_shape(build, outlines), params, mesh)
    if is_traced(params):
        return as_auto(lambda params: _tied_to(params, build(params)), mesh, shardings)(params)
    built = jax.jit(as_auto(build, mesh, shardings), out_shardings=shardings)(params)
    return with_setup(built, placement=placement_of(params))


def placed(component: AnyComponent, params: Named) -> AnyComponent:
    """`component`, with its state moved to the devices of `params` and sharded like them."""
    mesh, shard_over = mesh_of(params), setup_of(component).storage.shard_over
    if mesh is None:
        if shard_over and params and not is_traced(params):
            raise ValueError(
                f"Storage's shard_over is {shard_over!r}, but the parameters are on no mesh. "
                "Place them first, as with eqx.filter_shard(model, NamedSharding(mesh, P()))."
            )
        component = placed_like(component, next(iter(params.values()), None))
    elif not is_traced(params):
        component = jax.device_put(component, _shardings(component, params, mesh))
    elif mesh.explicit_axes:
        component = jax.reshard(component, _shardings(component, params, mesh))
    return with_setup(component, placement=placement_of(params))


def following(component: AnyComponent, params: Named) -> AnyComponent:
    """Move the state if the model has been sharded differently since the last step.

    That can be seen only outside jit.
    """
    setup = setup_of(component)
    if setup.placement is None or not params.keys() >= setup.placement.specs.keys():
        return component
    params = setup.pick(params)
    now = placement_of(params)
    if now is None or now.is_equivalent(setup.placement):
        return component
    return placed(component, params)


def keeping_shardings(update: Update, params: Named, optimizer: Component) -> Update:
    """`update`, with results that are sharded like its arguments. XLA shards all in between."""
    mesh, setup = mesh_of((params, optimizer)), setup_of(optimizer)
    if mesh is None:
        return update
    if setup.placement is not None and setup.placement.mesh_shape == mesh.shape_tuple:
        update = functools.partial(_constrained, update, setup.placement.specs)
    elif setup.storage.shard_over in mesh.auto_axes:
        raise TypeError(
            "To shard its state over an Auto axis, the optimizer must see where the "
            "parameters are. Outside jit, call opt = opt.shard_like(model)."
        )
    return functools.partial(same_shardings, update, (params, optimizer))


def _constrained(update: Update, specs: dict[str, tuple], inputs: Any, carry: tuple) -> tuple:
    """Run `update`, with gradients, weights and state sharded as `init` saw the weights."""
    mesh = mesh_of(carry)

    def constrain(x: Array, spec: tuple) -> Array:
        return lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))

    grads = {name: constrain(x, specs[name]) for name, x in inputs.grads.items()}
    params, optimizer = update(inputs._replace(grads=grads), carry)
    params = {name: constrain(x, specs[name]) for name, x in params.items()}

    shard_over = setup_of(optimizer).storage.shard_over
    if shard_over is None and not any(map(any, specs.values())):
        return params, optimizer  # nothing here shards the state, so it stays where the user put it

    def constrain_slot(x: Array, name: str, axes: AxisMap) -> Array:
        return constrain(x, slot_spec(x.shape, axes, specs[name], mesh, shard_over))

    def replicate(x: Array) -> Array:
        return constrain(x, ()) if x.ndim else x

    return params, _map_arrays(optimizer, constrain_slot, replicate)


def _tied_to(params: Named, component: AnyComponent) -> AnyComponent:
    """Make fresh state seem to depend on its parameter, so that XLA shards the two alike.

    Under jit, the sharding of a parameter over Auto axes is known only to XLA.
    """
    mesh = mesh_of(params)
    never, _ = lax.optimization_barrier((jnp.array(False), params))  # XLA cannot see it is false

    def tie(x: Array, name: str, axes: AxisMap) -> Array:
        param = params[name]
        shared = {}  # the slot's axes that have the size of the parameter's
        for position, axis in enumerate(axes):
            if axis is not None and x.shape[position] == param.shape[axis]:
                shared[position] = axis
        reduced = [axis for axis in range(param.ndim) if axis not in shared.values()]
        added = [position for position in range(x.ndim) if position not in shared]
        link = jnp.expand_dims(jnp.any(param != 0, reduced), added)
        return jnp.where(never & link, jnp.ones_like(x), x)

    def replicate(x: Array) -> Array:
        linked = jnp.where(never, jnp.ones_like(x), x)
        return lax.with_sharding_constraint(linked, NamedSharding(mesh, P()))

    return _map_arrays(component, tie, replicate)


def _shardings(component: Component, params: Named, mesh: Any) -> Any:
    """A tree like `component`, with the sharding of each of its arrays."""
    shard_over = setup_of(component).storage.shard_over
    if shard_over is not None and shard_over not in mesh.axis_names:
        raise ValueError(
            f"Storage's shard_over is {shard_over!r}, but the mesh has the axes {mesh.axis_names}."
        )

    def of_slot(x: Array, name: str, axes: AxisMap) -> NamedSharding:
        spec = slot_spec(x.shape, axes, spec_of(params[name]), mesh, shard_over)
        return NamedSharding(mesh, P(*spec))

    return _map_arrays(component, of_slot, lambda _: NamedSharding(mesh, P()))


def _map_arrays(
    outermost: AnyComponent,
    on_slot: Callable[[Any, str, AxisMap], Any],
    on_other: Callable[[Any], Any],
) -> AnyComponent:
    """Apply `on_slot(array, name, axes)` to each parameter's state, and `on_other` to the rest."""

    def map_component(_: str, component: Component) -> Component:
        setup = setup_of(component)

        def map_buffer(slot: str, key: str, buffer: Any) -> Any:
            first, *others = setup.plan.buffers[key]
            axes = setup.specs[first][slot].axes
            if others:
                axes = (None, *axes)  # a pack has a further axis in front
            return jax.tree.map(lambda x: on_slot(x, first, axes), buffer)

        state = {}
        for slot, buffers in component.state.items():
            state[slot] = {key: map_buffer(slot, key, buffer) for key, buffer in buffers.items()}
        remainders = {
            name: on_slot(x, name, tuple(range(x.ndim))) for name, x in setup.remainders.items()
        }

        mapped_children = set(map(id, children(component).values()))
        rest = jax.tree.map(
            lambda x: x if id(x) in mapped_children else on_other(x),
            with_setup(altered(component, state={}), remainders={}),
            is_leaf=lambda x: id(x) in mapped_children,
        )
        return with_setup(altered(rest, state=state), remainders=remainders)

    return map_components(outermost, map_component)
