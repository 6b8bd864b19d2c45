"""The interface of a format of state."""

import abc
from typing import Any, ClassVar, TypeAlias

import equinox as eqx
from jaxtyping import Array, Float, UInt32

Salt: TypeAlias = UInt32[Array, ""]
"""Seeds the random numbers of one rounding. See `_math.noise`."""

CODECS: dict[str, type["Codec"]] = {}
"""Every codec, by its name."""


class Codec(eqx.Module):
    """A way to hold a slot in fewer bits. Defining a subclass makes it available.

    If the format is a floating-point dtype, `encode` returns a plain array, which is decoded by a
    cast, and nothing else is needed. Any other format returns an instance of its own class. That
    has a field `codes`, shaped like the slot, and may have further arrays of the same rank, which
    are sharded like it. It implements `decode`, and checkpoints store its fields as they are.

    Slots hold squared gradients. So a format needs the range of float32, if need be through a
    scale for each block, and it must not round a value that is not zero to zero.

    Attributes:
        name: What `Storage(state_dtype=)` calls it.
    """

    name: ClassVar[str]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        CODECS[cls.name] = cls

    @classmethod
    @abc.abstractmethod
    def encode(cls, value: Float[Array, "*shape"], salt: Salt | None) -> "Held":
        """Round stochastically, or to the nearest value if there is no salt.

        A slow moving average changes by less than one code in a step, so only stochastic
        rounding lets it move at all.
        """

    def decode(self) -> Float[Array, "*shape"]:
        """The values that an instance stands for."""
        raise NotImplementedError(f"{type(self).__name__} returns instances, so it needs decode.")

    def check(self) -> None:
        """Raise a `ValueError` if the arrays, which came from a file, do not fit each other."""

    @classmethod
    def encoding(cls) -> str:
        """The name of its instances in checkpoints. Change it if their meaning changes."""
        return cls.name

    @property
    def shape(self) -> tuple[int, ...]:
        return vars(self)["codes"].shape

    @property
    def dtype(self) -> Any:
        return vars(self)["codes"].dtype


Held: TypeAlias = Array | Codec
"""One slot as it lies in memory."""
