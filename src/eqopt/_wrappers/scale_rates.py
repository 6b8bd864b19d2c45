ScaleRates = None
