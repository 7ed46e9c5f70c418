"""Simulation, predictive checks, exposure and the bootstrap."""
