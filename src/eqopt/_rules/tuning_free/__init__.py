"""Rules that need no learning rate, or no schedule."""
