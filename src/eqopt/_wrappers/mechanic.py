Mechanic = None
