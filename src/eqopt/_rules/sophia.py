Sophia = None
