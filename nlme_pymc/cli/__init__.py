"""The nlme-pymc command."""
