Monitor = None
