"""Structural models: doses, differential equations, their solver and the model libraries."""

import lazy_loader

__getattr__ = lazy_loader.attach(__name__, ["pd", "pk", "survival"])[0]
