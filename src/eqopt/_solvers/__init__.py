"""Optimizers for smooth, full-batch losses, and the loop that runs them until they converge."""
