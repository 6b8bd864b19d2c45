"""Match the axes of a slot with its parameter's, and so with a mesh's."""

import math
from collections.abc import Callable
from typing import Any

import jax

from .part import AnyPart, Part

AxisMap = tuple[int | None, ...]  # for each axis of a slot, the parameter's axis


def map_slots(
    outermost: AnyPart, on_slot: Callable[[Any, str, AxisMap], Any], on_scalar: Callable[[Any], Any]
) -> AnyPart:
    def map_part(prefix: str, part: Part) -> Part:
        def on_buffer(slot: str, names: tuple[str, ...], held: Any) -> Any:
            name, stacked = names[0], (None,) * (len(names) > 1)
            shape = held.shape[len(stacked) :]
            axes = part._slot_axes(slot, name) or _axes_by_size(
                shape, part._layout.trainable[name].shape
            )
            return jax.tree.map(lambda x: on_slot(x, name, stacked + axes), held)

        buffers = part._plan.buffers
        state = {
            slot: {key: on_buffer(slot, buffers[key], x) for key, x in held.items()}
            for slot, held in part.state.items()
        }
        remainder = {n: on_slot(x, n, tuple(range(x.ndim))) for n, x in part._remainder.items()}
        rest = part._with(state={}, _remainder={})
        rest = jax.tree.map(
            lambda x: x if isinstance(x, Part) else on_scalar(x),
            rest,
            is_leaf=lambda x: x is not rest and isinstance(x, Part),
        )
        return rest._with(state=state, _remainder=remainder)

    return outermost._map_parts(map_part)


def _axes_by_size(shape: tuple[int, ...], param_shape: tuple[int, ...]) -> AxisMap:
    """Pair axes of equal size in order, from the last."""
    if len(shape) == len(param_shape):
        return tuple(a if n == param_shape[a] else None for a, n in enumerate(shape))
    axes, end = [], len(param_shape)
    for size in reversed(shape):
        axes.append(next((a for a in reversed(range(end)) if param_shape[a] == size), None))
        end = end if axes[-1] is None else axes[-1]
    return tuple(reversed(axes))


def slot_spec(
    shape: tuple[int, ...], axes: AxisMap, param_spec: tuple, mesh: Any, over: str | None
) -> tuple:
    def divides(names: tuple[str, ...], size: int) -> bool:
        return size % math.prod(mesh.shape[name] for name in names) == 0

    spec = [mesh_axes(param_spec[a]) if a is not None and a < len(param_spec) else () for a in axes]
    spec = [names if divides(names, size) else () for names, size in zip(spec, shape, strict=True)]
    if over is not None and not any(over in names for names in spec):
        roomy = (i for i, size in enumerate(shape) if divides((*spec[i], over), size))
        if (i := next(roomy, None)) is not None:
            spec[i] += (over,)
    if spec == [mesh_axes(entry) for entry in param_spec] + [()] * (len(spec) - len(param_spec)):
        return param_spec  # the same spelling, so that the two compare equal
    while spec and not spec[-1]:
        spec.pop()
    return tuple(spec)


def mesh_axes(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return () if entry is None else (entry,) if isinstance(entry, str) else entry
