Kron = None
