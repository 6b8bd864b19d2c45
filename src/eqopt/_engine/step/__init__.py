"""What `step` and `descend` do: check the arguments, run the hooks, and call the formulas."""
