"""Wrappers that decide which gradients reach which optimizer."""
