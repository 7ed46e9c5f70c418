"""The estimator's vector ``theta`` in a document. No other part of a file depends on its meaning.

The optimum and its matrices are kept exactly, in the coordinates that the document names. Every
other ``theta`` is kept as natural values.
"""

from typing import Any, NamedTuple

import numpy as np

from nlme_pymc.inference.solution import Solution
from nlme_pymc.io.document import Document, positions, shaped
from nlme_pymc.model.log_coordinates import from_log
from nlme_pymc.model.population import Population
from nlme_pymc.results.uncertainty import invert

COORDINATES = "cholesky"


class Optimum(NamedTuple):
    theta: np.ndarray
    uncertainty: tuple[np.ndarray, np.ndarray] | None
    score_noise: np.ndarray
    curvature: np.ndarray | None = None


def _free_names(population: Population) -> list[str]:
    return [name for name, free in zip(population.names, population.free) if free]


def write_optimum(solution: Solution, population: Population) -> Document:
    covariance, lost = solution.uncertainty or (None, None)
    return {
        "coordinates": COORDINATES,
        "names": population.names,
        "values": solution.theta,
        "free": _free_names(population),
        "covariance": covariance,
        "unidentified": lost,
        "score_covariance": solution.score_noise,
        "curvature": solution.curvature,
    }


def read_optimum(optimum: Document, population: Population) -> Optimum:
    if optimum["coordinates"] not in (COORDINATES, "log"):
        raise ValueError(f"the coordinates {optimum['coordinates']!r} are unknown")
    order = positions(population.names, optimum["names"])
    free = positions(_free_names(population), optimum["free"])
    theta = shaped(optimum["values"], len(order))[order]

    def matrix(key: str) -> np.ndarray:
        return shaped(optimum[key], len(free), len(free))[np.ix_(free, free)]

    if optimum["coordinates"] == COORDINATES:
        if optimum["covariance"] is None:
            curvature = None if optimum.get("curvature") is None else matrix("curvature")
            return Optimum(theta, None, matrix("score_covariance"), curvature)
        lost = shaped(optimum["unidentified"], len(free))[free].astype(bool)
        return Optimum(theta, (matrix("covariance"), lost), matrix("score_covariance"))
    steps = 1e-6 * np.eye(len(theta))[population.free]
    changes = [from_log(theta + s, population) - from_log(theta - s, population) for s in steps]
    slopes = np.reshape(changes, steps.shape)[:, population.free] / 2e-6
    covariance, lost = invert(matrix("information"), matrix("complete_information"), "importance")
    back = np.linalg.pinv(slopes)
    score_noise = back @ matrix("score_covariance") @ back.T
    return Optimum(from_log(theta, population), (slopes.T @ covariance @ slopes, lost), score_noise)


def write_values(theta: np.ndarray, population: Population) -> dict[str, float]:
    with np.errstate(all="ignore"):
        return dict(zip(population.names, population.natural(theta).tolist(), strict=True))


def read_values(values: dict[str, Any], population: Population) -> np.ndarray:
    """theta from natural values, which must be the model's."""
    positions(population.names, [*values])
    return population.nearest(values)
