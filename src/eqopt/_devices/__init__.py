"""Arrays on several devices: shardings, collectives, and dividing work over a mesh."""
