"""Use optax and eqopt together, and take over a run from optax."""
