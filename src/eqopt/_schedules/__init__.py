"""What the classes in `eqopt.schedules` are built from."""
