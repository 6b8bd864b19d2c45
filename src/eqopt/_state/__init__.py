"""How per-parameter state is held in memory: compression and packing."""
