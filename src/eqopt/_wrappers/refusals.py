"""Reasons for which several wrappers refuse a part within them."""

USES_LOSS = {
    "uses_loss": "it works with the loss itself, and would be handed gradients of something else"
}
ONE_LOSS = "Sum the batches within the loss instead."
