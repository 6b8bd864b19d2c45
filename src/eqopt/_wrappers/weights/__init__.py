"""Wrappers that average, extrapolate or constrain the weights."""
