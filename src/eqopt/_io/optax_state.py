import_optax_state = None
