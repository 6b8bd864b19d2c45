"""Reasons for which several wrappers refuse an optimizer within them."""

from .._base import Refusals

USES_LOSS: Refusals = {
    "uses_loss": "it works with the loss itself, and would be handed gradients of something else"
}

WHOLE_TREE: Refusals = {
    "whole_tree": (
        "it updates all parameters together, with one learning rate",
        "Use eqopt.Groups, or scale its learning_rate.",
    )
}
