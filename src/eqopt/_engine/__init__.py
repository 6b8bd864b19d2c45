"""Functions that initialise, step and inspect any optimizer, through the protocol alone.

docs/architecture.md follows a gradient through these files, and defines the terms that they use:
component, stack, slot, tracked field, formula, hook, tag, cohort and remainder.
"""
