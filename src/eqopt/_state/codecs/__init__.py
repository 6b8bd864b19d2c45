"""The formats that `Storage(state_dtype=)` can hold a slot in.

Each file in this folder defines one subclass of `Codec`. They are all imported here, so a new
format needs nothing but its file.
"""

import importlib
import pkgutil

from .codec import CODECS, Codec, Held

__all__ = ["CODECS", "Codec", "Held"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
