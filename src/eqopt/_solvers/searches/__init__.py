"""Line searches and trust regions: how far to go along a direction."""
