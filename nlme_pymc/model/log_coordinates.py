"""theta as format 1's saved results and checkpoints hold it."""

import numpy as np

from nlme_pymc.model.covariance import INSIDE
from nlme_pymc.model.population import Population


def from_log(old: np.ndarray, population: Population) -> np.ndarray:
    """theta from format 1's: logarithms of standard deviations, and atanh of correlations, which are
    partial ones in a block that has none fixed."""
    covariance, values = population.covariance, old.copy()
    values[covariance.pivots] = np.exp(old[covariance.pivots])
    for block in covariance.blocks:
        size = len(block.dimensions)
        below, lower = np.tril_indices(size, -1), np.zeros((size, size))
        values[block.places] = lower[below] = np.tanh(old[block.places]) * INSIDE
        if block.free_correlations:
            left = np.sqrt(1 - lower**2)
            root, pivots = (
                (lower + np.eye(size)) * np.cumprod(left, axis=1) / left,
                covariance.pivots[block.dimensions],
            )
            if block.is_factor:
                root *= values[pivots, None]
                values[pivots] = np.diagonal(root)
            values[block.places] = (root if block.is_factor else root @ root.T)[below]
    return values
