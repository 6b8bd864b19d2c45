"""Hold an array in bfloat16."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._math.rounding import round_stochastically
from .codec import Codec, Held, Salt


class BFloat16(Codec):
    name = "bfloat16"

    @classmethod
    def encode(cls, value: Float[Array, "*shape"], salt: Salt | None) -> Held:
        if salt is None:
            return value.astype(jnp.bfloat16)
        return round_stochastically(value, jnp.bfloat16, salt)
