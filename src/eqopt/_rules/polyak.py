PolyakSGD = None
MoMo = None
MoMoAdam = None
