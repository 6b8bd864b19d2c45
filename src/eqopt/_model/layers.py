"""Read a parameter's role and axes from the Equinox layer that owns it."""

from typing import NamedTuple

from equinox import nn

from .axes import Axes, Role


class Owner(NamedTuple):
    """What a layer says of one of its arrays.

    Attributes:
        role: What the array does.
        rank: The array's rank in a single layer, if that is fixed. Further axes are a stack.
        layer: The name of the layer's class, or `None` if no known layer owns the array.
        groups: The number of groups of a convolution.
        follows_neighbours: It has no fixed rank, but is stacked like the layers near it.
    """

    role: Role
    rank: int | None
    layer: str | None = None
    groups: int = 1
    follows_neighbours: bool = False

    def axes(self, shape: tuple[int, ...]) -> Axes:
        everything = tuple(range(len(shape)))
        if self.rank is None or self.rank > len(shape):
            if len(shape) < 2:
                return Axes(shape, everything)
            return Axes(shape, everything[-2:-1], everything[-1:], known=False)

        depth = len(shape) - self.rank
        stack, own = everything[:depth], everything[depth:]
        if self.follows_neighbours and len(own) > 1:
            return Axes(shape, own[-2:-1], own[-1:], stack)
        if self.role is Role.MATRIX:
            # Equinox stores transposed convolutions as (out, in, *kernel) too.
            return Axes(shape, own[:1], own[1:], stack, self.groups)
        if self.role is Role.EMBEDDING:
            return Axes(shape, own[1:], own[:1], stack)
        return Axes(shape, own, stack=stack)


def owner(layer: object, field: str) -> Owner:
    """What `layer` says of the array in this field."""
    match layer, field:
        case nn.Linear(), "weight":
            found = Owner(Role.MATRIX, 2)
        case nn.GRUCell() | nn.LSTMCell(), "weight_ih" | "weight_hh":
            found = Owner(Role.MATRIX, 2)
        case nn.Linear() | nn.GRUCell() | nn.LSTMCell(), "bias" | "bias_n":
            found = Owner(Role.BIAS, 1)
        case nn.Conv() | nn.ConvTranspose(), "weight":
            found = Owner(Role.MATRIX, 2 + layer.num_spatial_dims, groups=layer.groups)
        case nn.Conv() | nn.ConvTranspose(), "bias":
            found = Owner(Role.BIAS, 1 + layer.num_spatial_dims)
        case nn.Embedding(), "weight":
            found = Owner(Role.EMBEDDING, 2)
        case nn.LayerNorm() | nn.RMSNorm(), "weight" | "bias":
            found = Owner(Role.NORM, len(layer.shape))
        case nn.GroupNorm() | nn.BatchNorm(), "weight" | "bias":
            found = Owner(Role.NORM, 1)
        case nn.WeightNorm(), "g":
            found = Owner(Role.NORM, None, follows_neighbours=True)
        case nn.PReLU(), _:
            found = Owner(Role.OTHER, None, follows_neighbours=True)
        case _:
            return Owner(Role.OTHER, None)
    return found._replace(layer=_equinox_class(layer))


def _equinox_class(layer: object) -> str:
    """The most general of Equinox's layers that this is: `Conv` for a `Conv2d` or its subclass."""
    bases = [base for base in type(layer).__mro__ if base.__module__.startswith("equinox.nn.")]
    names = [base.__name__ for base in bases if base is not nn.StatefulLayer]
    return names[-1]
