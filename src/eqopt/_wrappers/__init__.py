"""The built-in wrappers, by family."""
