"""A reason for which several wrappers refuse an optimizer within them."""

from .._base import Refusals

USES_LOSS: Refusals = {
    "uses_loss": "it works with the loss itself, and would be handed gradients of something else"
}
