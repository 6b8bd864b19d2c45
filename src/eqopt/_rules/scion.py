Scion = None
