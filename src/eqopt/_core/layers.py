"""Read a parameter's role and axes from the Equinox layer that owns it."""

from typing import Any

from equinox import nn

from .leaf import Axes, Role


def describe(layer: Any, field: str, shape: tuple[int, ...]) -> tuple[Role, Axes]:
    """The role and axes of the array that `layer` holds in `field`."""
    role, rank = _role_and_rank(layer, field)
    axes = tuple(range(len(shape)))
    if rank is None or rank > len(shape):
        if len(shape) < 2:
            return role, Axes(shape, outputs=axes)
        return role, Axes(shape, outputs=axes[-2:-1], inputs=axes[-1:])

    stack, own = axes[: len(shape) - rank], axes[len(shape) - rank :]
    if role is Role.MATRIX:
        # Equinox stores transposed convolutions as (out, in, *kernel) too.
        return role, Axes(shape, own[:1], own[1:], stack, getattr(layer, "groups", 1))
    if role is Role.EMBEDDING:
        return role, Axes(shape, own[1:], own[:1], stack)
    return role, Axes(shape, own, stack=stack)


def _role_and_rank(layer: Any, field: str) -> tuple[Role, int | None]:
    """The rank is that of a single layer's array; further axes come from stacking."""
    match layer, field:
        case nn.Linear(), "weight":
            return Role.MATRIX, 2
        case nn.GRUCell() | nn.LSTMCell(), "weight_ih" | "weight_hh":
            return Role.MATRIX, 2
        case nn.Linear() | nn.GRUCell() | nn.LSTMCell(), "bias" | "bias_n":
            return Role.BIAS, 1
        case nn.Conv() | nn.ConvTranspose(), "weight":
            return Role.MATRIX, 2 + layer.num_spatial_dims
        case nn.Conv() | nn.ConvTranspose(), "bias":
            return Role.BIAS, 1 + layer.num_spatial_dims
        case nn.Embedding(), "weight":
            return Role.EMBEDDING, 2
        case nn.LayerNorm() | nn.RMSNorm(), "weight" | "bias":
            return Role.NORM, len(layer.shape)
        case nn.GroupNorm() | nn.BatchNorm(), "weight" | "bias":
            return Role.NORM, 1
        case nn.WeightNorm(), "g":
            return Role.NORM, None
        case _:
            return Role.OTHER, None
