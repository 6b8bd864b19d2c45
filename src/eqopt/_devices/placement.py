"""Read how arrays are sharded, and shard a slot like its parameter.

With Explicit mesh axes an array's type carries its sharding. With Auto axes only
concrete arrays do, so an optimizer remembers what it last saw on those.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import (
    NamedSharding,
    auto_axes,
    explicit_axes,
    get_abstract_mesh,
    use_abstract_mesh,
)
from jax.sharding import PartitionSpec as P

from .._math import Named, Tree, is_traced
from .._state.plan import AxisMap


class Placement(NamedTuple):
    """How the parameters are sharded. It names no device, so it can be pickled."""

    mesh_shape: tuple[tuple[str, int], ...]
    specs: dict[str, tuple]

    def is_equivalent(self, other: "Placement") -> bool:
        same = (split_axes(x) == split_axes(other.specs[name]) for name, x in self.specs.items())
        return self.mesh_shape == other.mesh_shape and all(same)


def mesh_of(tree: Any) -> Any:
    """The mesh that a tree lives on, abstract if it is traced, or None."""
    meshes = (sharding.mesh for x in jax.tree.leaves(tree) if (sharding := _sharding(x)))
    mesh = next(meshes, None)
    return None if mesh is None or mesh.manual_axes else mesh


def placement_of(params: Named) -> Placement | None:
    """The sharding of `params` over Auto axes, or `None` if there is none or they are traced."""
    mesh = mesh_of(params)
    if mesh is None or not mesh.auto_axes or is_traced(params):
        return None
    return Placement(mesh.shape_tuple, {name: spec_of(x) for name, x in params.items()})


def same_shardings(function: Callable[..., Tree], like: Tree, *args: Any) -> Tree:
    """`function(*args)`, run with Explicit axes made Auto, with its result sharded as `like` is."""
    mesh = mesh_of(like)
    if mesh is None:
        return function(*args)
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, P(*spec_of(x))), like)
    return as_auto(function, mesh, shardings)(*args)


def as_the_caller_sees_it(loss: Callable[[Named], Any], params: Named) -> Callable[[Named], Any]:
    """`loss`, with the mesh's Explicit axes restored when it is called from within an update."""
    mesh = mesh_of(params)
    if mesh is None or not mesh.explicit_axes:
        return loss
    specs = {name: jax.typeof(x).sharding.spec for name, x in params.items()}

    def with_explicit_axes(params: Named) -> Any:
        if not get_abstract_mesh().auto_axes:
            return loss(params)
        return explicit_axes(loss, axes=mesh.explicit_axes, in_sharding=(specs,))(params)

    return with_explicit_axes


def as_auto(function: Callable, mesh: Any, shardings: Any) -> Callable:
    """`function`, run with Explicit axes made Auto, and with these shardings for its results."""
    if not mesh.explicit_axes:
        return function

    def explicit_part(sharding: NamedSharding) -> P:
        entries = []
        for entry in sharding.spec:
            entries.append(tuple(axis for axis in mesh_axes(entry) if axis in mesh.explicit_axes))
        return P(*entries)

    def wrapped(*args: Any) -> Any:
        with use_abstract_mesh(mesh.abstract_mesh):
            specs = jax.tree.map(explicit_part, shardings)
            return auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*args)

    return wrapped


def _sharding(x: Any) -> NamedSharding | None:
    sharding = jax.typeof(x).sharding if is_traced(x) else getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def spec_of(x: Any) -> tuple:
    """The partition spec of an array as a tuple, which is empty if it is on no mesh."""
    sharding = _sharding(x)
    return () if sharding is None else tuple(sharding.spec)


def split_axes(spec: tuple) -> tuple:
    """Which mesh axes split which axes of an array."""
    return tuple((axis, mesh_axes(entry)) for axis, entry in enumerate(spec) if entry)


def slot_spec(
    shape: tuple[int, ...], axes: AxisMap, param_spec: tuple, mesh: Any, over: str | None
) -> tuple:
    """A slot's partition spec: that of its parameter, split also along the mesh axis `over`."""

    def divides(names: tuple[str, ...], size: int) -> bool:
        return size % math.prod(mesh.shape[name] for name in names) == 0

    spec = []
    for size, axis in zip(shape, axes, strict=True):
        names = ()
        if axis is not None and axis < len(param_spec):
            names = mesh_axes(param_spec[axis])
        spec.append(names if divides(names, size) else ())
    if over is not None and not any(over in names for names in spec):
        for index, size in enumerate(shape):
            if divides((*spec[index], over), size):
                spec[index] += (over,)
                break

    padding = [()] * (len(spec) - len(param_spec))
    if spec == [mesh_axes(entry) for entry in param_spec] + padding:
        return param_spec  # the same spelling, so that the two compare equal
    while spec and not spec[-1]:
        spec.pop()
    return tuple(spec)


def mesh_axes(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """One entry of a partition spec, as a tuple of names."""
    if entry is None:
        return ()
    return (entry,) if isinstance(entry, str) else entry
