LeastSquares = None
