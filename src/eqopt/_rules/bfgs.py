BFGS = None
