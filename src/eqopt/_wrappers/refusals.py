"""Reasons for which several wrappers refuse an optimizer within them."""

from .._base import Refusals

USES_LOSS: Refusals = {
    "uses_loss": "it works with the loss itself, and would be handed gradients of something else"
}

WHOLE_TREE: Refusals = {
    "whole_tree": (
        "it takes one step for all parameters, so none has a learning rate of its own",
        "Use eqopt.Groups, or scale its learning_rate.",
    )
}
