Distributed = None
