"""Evaluate a loss and its gradient a few examples at a time.

Start with `loss.py`. `arguments.py` cuts the batch, and `tracing.py` records the loss of one
micro-batch as a jaxpr. `accumulation.py` runs that jaxpr in a loop, and `results.py` combines the
micro-batches' `aux`.

A *run* is consecutive micro-batches of one size. A batch has one run, and a second one if its last
micro-batch is shorter.
"""

from .loss import microbatched

__all__ = ["microbatched"]
