"""Changes of the parameters that leave every prediction as it is.

Two compartments can trade places, and so can absorption and elimination (the *flip-flop*). Both are
linear in the logarithms. They are found by trial, so they need no names and suit any equations.
"""

from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np

from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.model.distribution import PopulationDistribution

# The flip-flop on the logarithms of (ka, V, CL), and of (ka, V, k).
_FLIP_FLOPS = np.array([[[0, -1, 1], [-1, 0, 1], [0, 0, 1]], [[0, 0, 1], [-1, 1, 1], [1, 0, 0]]])
# The candidates grow as the fourth power of the number of parameters.
_MOST_PARAMETERS = 16
# Log-likelihoods this close are equal to within a solver's error.
_SAME = 0.02


class Symmetry(NamedTuple):
    """``matrix @ x`` is the twin of x. The twin of the twin is x again."""

    matrix: np.ndarray
    is_flip_flop: bool

    def speeds_absorption(self, x: np.ndarray) -> bool:
        """Whether ``x`` is on the side of a flip-flop where absorption is the slower."""
        # V, like ka in the form with CL, has a negative entry, and grows as ka does.
        growth = (self.matrix @ x - x)[self.matrix.min(axis=1) < 0]
        return bool(self.is_flip_flop and growth[0] > 0)


def _candidates(entries: list[int], random: list[int], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Matrices, and which of them are flip-flops. A swap matters only between random entries."""
    pairs = list(combinations(random, 2))
    swaps = [(pair, pair) for pair in pairs]
    swaps += [(a, b) for a, b in combinations(pairs, 2) if not set(a) & set(b)]
    orders, rows = np.tile(np.arange(size), (len(swaps), 1)), np.arange(len(swaps))[:, None]
    for pair in np.array(swaps, int).reshape(-1, 2, 2).transpose(1, 0, 2):
        orders[rows, pair] = pair[:, ::-1]
    triples = np.array(list(permutations(entries, 3)), int).reshape(-1, 3)
    flips = np.tile(np.eye(size, dtype=np.int8), (len(triples), len(_FLIP_FLOPS), 1, 1))
    for form, matrix in enumerate(_FLIP_FLOPS):
        flips[
            np.arange(len(triples))[:, None, None], form, triples[..., None], triples[:, None]
        ] = matrix
    matrices = np.concatenate([np.eye(size, dtype=np.int8)[orders], flips.reshape(-1, size, size)])
    return matrices, np.arange(len(matrices)) >= len(swaps)


def find_symmetries(
    compiled: CompiledModel, distribution: PopulationDistribution, positions: np.ndarray
) -> list[Symmetry]:
    """Those that hold for the best-sampled subjects, near these ``positions`` of theirs."""
    parameters = compiled.model.parameters.values()
    entries = [k for k, parameter in enumerate(parameters) if parameter.scale.is_logarithmic]
    if not 2 <= len(entries) <= _MOST_PARAMETERS:
        return []
    size, (matrices, flips) = (
        len(parameters),
        _candidates(entries, [k for k in entries if k in distribution.random], len(parameters)),
    )
    points = distribution.complete(positions)
    for subject in np.argsort(-np.diff(compiled.starts), kind="stable")[:3]:
        x = np.tile(points[subject], (1 + len(matrices), 1))
        # Starting values are often equal, and equal values would trade places for nothing.
        x[:, entries] += 0.1 * np.sin(1 + subject + np.arange(len(entries)))
        x[1:, :size] = matrices @ x[0, :size]
        values = compiled.evaluate(
            x, np.full(len(x), subject), distribution.segments, structural=False
        )[0]
        kept = np.isclose(values[1:], values[0], rtol=_SAME**2, atol=_SAME) & np.isfinite(values[0])
        matrices, flips = matrices[kept], flips[kept]
    whole = np.tile(np.eye(compiled.size), (len(matrices), 1, 1))
    whole[:, :size, :size] = matrices
    # Parameters that the data do not feel pass in every combination, so the simplest are kept.
    simplest = np.argsort((whole != np.eye(compiled.size)).any(axis=2).sum(axis=1), kind="stable")
    return [Symmetry(whole[k], bool(flips[k])) for k in simplest[: len(entries)]]
