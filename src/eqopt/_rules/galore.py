GaLore = None
