"""What an optimizer is made of: its fields and hooks, and the `Leaf` and `Context` it receives."""
