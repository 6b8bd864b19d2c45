"""What `init` does: make fresh state, and take over that of an earlier optimizer."""
