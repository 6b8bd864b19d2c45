"""How slots are held: storage, packing and placement."""
