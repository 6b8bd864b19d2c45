"""Wrappers that scale the learning rate."""
