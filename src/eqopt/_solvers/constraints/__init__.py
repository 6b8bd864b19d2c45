"""Equality and inequality constraints, by an augmented Lagrangian."""
