MARS = None
