"""Line searches, and what the optimizers that use them have in common."""
