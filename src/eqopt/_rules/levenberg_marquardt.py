LevenbergMarquardt = None
