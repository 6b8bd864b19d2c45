"""Read a parameter's role and axes from the Equinox layer that owns it."""

from typing import NamedTuple

from equinox import nn

from .axes import Axes, Role


class Owner(NamedTuple):
    """What a layer says of one of its arrays."""

    role: Role
    rank: int | None  # that of a single layer's array; further axes come from stacking
    groups: int = 1
    follows_neighbours: bool = False  # has no fixed rank, but is stacked as the layers near it

    def axes(self, shape: tuple[int, ...]) -> Axes:
        axes = tuple(range(len(shape)))
        is_known = self.rank is not None and self.rank <= len(shape)
        depth = len(shape) - (self.rank or 0) if is_known else 0
        stack, own = axes[:depth], axes[depth:]
        if (not is_known or self.follows_neighbours) and len(own) > 1:
            return Axes(shape, own[-2:-1], own[-1:], stack)
        if self.role is Role.MATRIX:
            # Equinox stores transposed convolutions as (out, in, *kernel) too.
            return Axes(shape, own[:1], own[1:], stack, self.groups)
        if self.role is Role.EMBEDDING and is_known:
            return Axes(shape, own[1:], own[:1], stack)
        return Axes(shape, own, stack=stack)


def owner(layer: object, field: str) -> Owner:
    role, rank = _role_and_rank(layer, field)
    groups = layer.groups if isinstance(layer, nn.Conv | nn.ConvTranspose) else 1
    return Owner(role, rank, groups, isinstance(layer, nn.PReLU | nn.WeightNorm))


def _role_and_rank(layer: object, field: str) -> tuple[Role, int | None]:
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
