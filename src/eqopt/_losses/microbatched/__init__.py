"""Evaluate a loss and its gradient a few examples at a time.

`loss` is the way in. `arguments` cuts the batch, `tracing` records the loss of one micro-batch,
`accumulation` runs that record in a loop, and `results` puts the micro-batches' `aux` together.
"""

from .loss import microbatched

__all__ = ["microbatched"]
