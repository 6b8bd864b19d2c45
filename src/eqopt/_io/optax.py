from .from_optax import FromOptax
from .to_optax import to_optax

__all__ = ["FromOptax", "to_optax"]
