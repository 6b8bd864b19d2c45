"""Drivers that run an optimizer on a loss."""
