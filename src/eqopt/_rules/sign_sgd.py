SignSGD = None
