"""Move optimizer state to and from PyTorch, without importing it."""
