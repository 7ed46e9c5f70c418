"""A population's numbers, as the variables of a PyMC model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from nlme_pymc.bayes.priors import block_name, has_joint_prior
from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.model.names import variable_name
from nlme_pymc.model.population import Population


class Theta:
    """theta as separate tensors, so that each variable depends only on the entries that it reads."""

    def __init__(self, entries: list[Tensor]) -> None:
        self._entries = [pt.as_tensor(entry) for entry in entries]

    def __getitem__(self, places: Any) -> Tensor:
        places = places[-1] if isinstance(places, tuple) else places
        if np.ndim(places) == 0:
            return self._entries[places]
        return pt.stack([self._entries[k] for k in places])


@double_precision()
def assemble(population: Population, variables: Mapping[str, Tensor]) -> tuple[Theta, Tensor]:
    """theta, for the means and the standard deviations; and Omega."""
    values: dict[str, Any] = {k: np.float64(v) for k, v in population.model.values.items()}
    values |= {name: variable.astype("float64") for name, variable in variables.items()}
    scales = zip(population.names, population.scales, strict=True)
    theta = Theta([scale.transformed(values[name]) for name, scale in scales])
    covariance = population.covariance.of_natural
    spreads = pt.zeros(len(population.names))
    if len(covariance.places):
        spreads = spreads[covariance.places].set(theta[covariance.places])
    for block in covariance.blocks:
        if has_joint_prior(population, block):
            root = values[block_name(population, block)]
            correlations = (root @ root.T)[np.tril_indices(len(block.dimensions), -1)]
            spreads = spreads[block.places].set(correlations)
            for k, place in enumerate(block.places):
                pm.Deterministic(variable_name(population.names[place]), correlations[k])
    return theta, covariance.matrix(spreads)
