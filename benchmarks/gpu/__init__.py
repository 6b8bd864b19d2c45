"""Check eqopt on an accelerator, and time it there. Run it with `make bench-gpu`."""
