"""Run an optimizer until it converges, and differentiate the minimum that it finds."""
