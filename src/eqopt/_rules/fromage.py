Fromage = None
