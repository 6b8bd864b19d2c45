"""Losses that tell an optimizer more than their value."""
