"""Curve fits, and the errors of the parameters at a minimum."""
