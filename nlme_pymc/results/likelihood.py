"""-2LL and the information criteria."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from nlme_pymc.model.population import Population

type Method = Literal["importance", "linearization"]


def check_method(method: str) -> None:
    if method not in ("importance", "linearization"):
        raise ValueError(f"The method must be 'importance' or 'linearization', not {method!r}.")


def bicc_penalty(population: Population) -> float:
    """log N for each number that describes variation between subjects, and log n for each other.

    The first are the variances, the correlations, what describes a mixture, and the coefficients on
    random parameters.
    """
    between = np.zeros(len(population.names), bool)
    between[population.covariance.places] = True
    if population.shares:
        between[population.shares.places] = True
    for effect in population.effects:
        between[effect.places] |= (
            effect.parameter in population.random or effect.term.form == "latent"
        )
    sizes = np.where(between, population.study.n_subjects, population.study.n_observations)
    return float(np.log(sizes[population.free]).sum())


@dataclass(frozen=True)
class Likelihood:
    """``minus2ll`` keeps every constant. ``mc_error`` is its Monte Carlo standard error, which
    errs on the high side; a linearised likelihood has none. ``penalty`` is -2 times the priors' log
    density at the estimates, and is no part of ``minus2ll`` or of the criteria."""

    method: Method
    minus2ll: float
    mc_error: float
    aic: float
    bic: float
    bicc: float
    n_parameters: int
    by_subject: pd.Series = field(repr=False, compare=False)
    penalty: float = 0.0


def summarise(
    population: Population, method: Method, by_subject: np.ndarray, mc_error: float, penalty: float
) -> Likelihood:
    total, count = float(by_subject.sum()), int(population.free.sum())
    return Likelihood(
        method,
        total,
        mc_error,
        total + 2 * count,
        total + count * float(np.log(population.study.n_subjects)),
        total + bicc_penalty(population),
        count,
        pd.Series(by_subject, population.study.subjects, name="minus2ll"),
        penalty,
    )
