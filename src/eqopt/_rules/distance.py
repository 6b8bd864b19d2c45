DoG = None
DoWG = None
DAdaptAdamW = None
