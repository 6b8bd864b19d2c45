"""An optimizer's arrays under flat keys, and the files that hold them."""
