"""Wrappers that watch for bad gradients."""
