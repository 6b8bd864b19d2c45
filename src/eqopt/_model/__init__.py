"""What a model holds: names, roles, axes, selectors, and what trains."""
