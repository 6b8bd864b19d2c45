OuterMomentum = None
