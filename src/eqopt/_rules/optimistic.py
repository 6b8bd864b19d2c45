OptimisticAdam = None
