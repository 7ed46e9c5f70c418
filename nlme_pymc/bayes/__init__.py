"""The same models as ordinary PyMC models."""
