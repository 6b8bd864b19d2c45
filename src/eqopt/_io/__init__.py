"""Checkpoints, and bridges to other libraries."""
