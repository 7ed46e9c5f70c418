"""Nonlinear mixed-effects models and their covariates, on PyMC."""

from importlib.metadata import version

import lazy_loader

__version__ = version("nlme-pymc")

# The public names are in __init__.pyi. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
