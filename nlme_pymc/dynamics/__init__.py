"""Structural models: doses, differential equations, their solver and the model libraries."""
