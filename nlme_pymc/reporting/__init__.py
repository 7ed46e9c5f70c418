"""Plots, tables and pages for people to read."""

import lazy_loader

__getattr__ = lazy_loader.attach(__name__, ["plot"])[0]
