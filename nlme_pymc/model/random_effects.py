"""Which entries of a subject's ``x`` are random, and where their covariance lies in theta."""

from collections.abc import Sequence

import numpy as np

from nlme_pymc.model import numbers
from nlme_pymc.model.covariance import Block, Covariance
from nlme_pymc.model.effects import Slot
from nlme_pymc.model.model import Model


def _block(model: Model, level: str, members: list[str], dimensions: np.ndarray) -> Block:
    """``dimensions`` has a row for each occasion on which the block repeats."""
    names, pairs = list(model.values), zip(*np.tril_indices(len(members), -1))
    own = [numbers.correlation_name(model, (members[i], members[j]), level) for i, j in pairs]
    spreads = [model.flat_name(name, numbers.CORRELATIONS[level][1]) for name in members]
    free, places = model.fixed.isdisjoint(own), np.array([*map(names.index, own)])
    return Block(
        dimensions[0], places, free, free and model.fixed.isdisjoint(spreads), dimensions[1:]
    )


def random_entries(model: Model, slots: Sequence[Slot]) -> tuple[np.ndarray, Covariance]:
    """The parameters with an omega, and then every occasion's slots."""
    parameters, names = list(model.parameters), list(model.values)
    between = [name for name, parameter in model.parameters.items() if parameter.omega > 0]
    within = {len(parameters) + k: s for k, s in enumerate(slots) if s.occasion is not None}
    owners = np.array([parameters[slot.parameter] for slot in within.values()])
    blocks = [
        _block(model, "correlations", members, np.array([[*map(between.index, members)]]))
        for members in model.blocks
    ]
    for members in numbers.blocks(model, model.occasion_correlations):
        dimensions = len(between) + np.transpose([np.flatnonzero(owners == n) for n in members])
        blocks.append(_block(model, "occasion_correlations", members, dimensions))
    pivots = [names.index(model.flat_name(name, "omega")) for name in between]
    pivots += [slot.place for slot in within.values()]
    random = [*map(parameters.index, between), *within]
    return np.array(random, dtype=int), Covariance(np.array(pivots, dtype=int), blocks)
