"""Read a parameter's role and axes from the Equinox or Flax layer that owns it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from equinox import nn

from .axes import Axes, Role
from .libraries import class_names, is_flax_state, is_variable


class Owner(NamedTuple):
    """What the class of a layer shows about one of its arrays.

    Attributes:
        role: What the array does.
        rank: The array's rank in a single layer, if that is fixed. Further axes are a stack.
        layer: The name of the layer's class, or `None` if no known layer owns the array.
        groups: The number of groups of a convolution.
        follows_neighbours: Whether it has no fixed rank, and is taken to have the same stack axes
            as the layers near it.
        output_axes: For a matrix, which of a single layer's axes are outputs.
        is_by_name: Whether the layer was recognised only by the keys of a dict, as in Flax linen.
        is_dense: Whether it has several input axes, but is not a convolution.
    """

    role: Role
    rank: int | None
    layer: str | None = None
    groups: int = 1
    follows_neighbours: bool = False
    output_axes: tuple[int, ...] = (0,)
    is_by_name: bool = False
    is_dense: bool = False

    def for_shape(self, shape: tuple[int, ...]) -> "Owner":
        """Itself, or `NO_OWNER` if it goes by a key and the rank is not the usual one.

        A `kernel` of rank 3, for example, may be a convolution or a stack of dense layers.
        """
        if self.is_by_name and len(shape) != self.rank:
            return NO_OWNER
        return self

    def axes(self, shape: tuple[int, ...]) -> Axes:
        """The axes of an array of this shape. Without a known rank, a matrix has unknown axes."""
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
            outputs = tuple(own[axis] for axis in self.output_axes)
            inputs = tuple(axis for axis in own if axis not in outputs)
            return Axes(shape, outputs, inputs, stack, self.groups, is_dense=self.is_dense)
        if self.role is Role.EMBEDDING:
            return Axes(shape, own[1:], own[:1], stack)
        return Axes(shape, own, stack=stack)


NO_OWNER = Owner(Role.OTHER, None)


def owner(layer: object, field: str) -> Owner:
    """What is known about the array that `layer` holds in this field."""
    if isinstance(layer, Mapping):
        return _linen_owner(layer, field)
    if class_names(type(layer), "flax.nnx"):
        return _nnx_owner(layer, field)
    return _equinox_owner(layer, field)


def _equinox_owner(layer: object, field: str) -> Owner:
    match layer, field:
        case nn.Linear(), "weight":
            found = Owner(Role.MATRIX, 2)
        case nn.GRUCell() | nn.LSTMCell(), "weight_ih" | "weight_hh":
            found = Owner(Role.MATRIX, 2)
        case nn.Linear() | nn.GRUCell() | nn.LSTMCell(), "bias" | "bias_n":
            found = Owner(Role.BIAS, 1)
        case nn.Conv() | nn.ConvTranspose(), "weight":
            # Equinox stores transposed convolutions as (out, in, *kernel) too.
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
            return NO_OWNER
    return found._replace(layer=_equinox_class(layer))


def _equinox_class(layer: object) -> str:
    """The most general of Equinox's layers that this is: `Conv` for a `Conv2d` or its subclass."""
    bases = [base for base in type(layer).__mro__ if base.__module__.startswith("equinox.nn.")]
    names = [base.__name__ for base in bases if base is not nn.StatefulLayer]
    return names[-1]


_KERNEL = Owner(Role.MATRIX, 2, output_axes=(-1,))
_BIAS = Owner(Role.BIAS, 1)
_NORM = Owner(Role.NORM, 1)
_NNX_NORMS = "BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm"


def _nnx_owner(layer: Any, field: str) -> Owner:
    for name in sorted(class_names(type(layer), "flax.nnx")):
        match name, field:
            case ("Linear", "kernel") | ("LoRA", "lora_a" | "lora_b"):
                found = _KERNEL
            case "Linear" | "Conv" | "ConvTranspose", "bias":
                found = _BIAS
            case "LinearGeneral", "kernel":
                inputs, outputs = len(layer.in_features), len(layer.out_features)
                found = Owner(Role.MATRIX, inputs + outputs, output_axes=tuple(range(-outputs, 0)))
                found = found._replace(is_dense=inputs > 1)
            case "LinearGeneral", "bias":
                found = Owner(Role.BIAS, len(layer.out_features))
            case "Conv", "kernel":
                rank, groups = len(layer.kernel_shape), layer.feature_group_count
                found = _KERNEL._replace(rank=rank, groups=groups)
            case "ConvTranspose", "kernel":
                outputs = -2 if layer.transpose_kernel else -1
                found = Owner(Role.MATRIX, len(layer.kernel_shape), output_axes=(outputs,))
            case "Embed", "embedding":
                found = Owner(Role.EMBEDDING, 2)
            case "PReLU", "negative_slope":
                found = Owner(Role.OTHER, 0)
            case _, "scale" | "bias" if name in _NNX_NORMS:
                found = _NORM
            case _:
                continue
        return found._replace(layer=f"nnx.{name}")
    return NO_OWNER


_LINEN_LAYERS = {
    ("kernel",): {"kernel": _KERNEL},
    ("bias", "kernel"): {"kernel": _KERNEL, "bias": _BIAS},
    ("scale",): {"scale": _NORM},
    ("bias", "scale"): {"scale": _NORM, "bias": _NORM},
    ("embedding",): {"embedding": Owner(Role.EMBEDDING, 2)},
}


def _linen_owner(layer: Mapping, field: str) -> Owner:
    """Flax linen keeps a layer's parameters in a dict, and so does an NNX `State`."""
    if field not in ("kernel", "bias", "scale", "embedding"):
        return NO_OWNER
    keys = [str(key) for key, x in layer.items() if not _is_not_a_parameter(x)]
    found = _LINEN_LAYERS.get(tuple(sorted(keys)), {}).get(field)
    if found is None:
        return NO_OWNER
    return found._replace(layer="linen", is_by_name=True)


def _is_not_a_parameter(entry: object) -> bool:
    return entry is None or (is_variable(entry) and is_flax_state(type(entry), ()))
