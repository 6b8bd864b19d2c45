"""Wrappers that change the direction of a step."""
