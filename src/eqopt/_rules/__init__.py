"""The built-in update rules, by family."""
