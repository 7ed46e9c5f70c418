"""Covariate selection by a regularised horseshoe (Piironen and Vehtari 2017)."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.transforms import Transform

from nlme_pymc.bayes.priors import coefficient_units
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.covariates.search.space import Candidates, Space
from nlme_pymc.inference.checks import interval_ends
from nlme_pymc.model.model import Model
from nlme_pymc.model.names import variable_name
from nlme_pymc.model.population import Population
from nlme_pymc.model.term_text import TERM_DIMENSION, term_labels
from nlme_pymc.results.fit import Fit

# In units of the parameter's transformed scale, for one standard deviation of a covariate.
_SLAB, _SLAB_DEGREES, _USUAL_OMEGA = 0.5, 4, 0.3


class _PartlyCentred(Transform):
    """Measure an effect in its prior's width, or in its usual ``error`` if that is smaller. Neither
    a strong effect nor an absent one then lies in a funnel."""

    name, ndim_supp = "partly_centred", 0

    def __init__(self, error: float) -> None:
        self.error = error

    def _scale(self, inputs: tuple[Tensor, ...]) -> Tensor:
        return (inputs[-1] ** -2 + self.error**-2) ** -0.5

    def forward(self, value: Any, *inputs: Any) -> Tensor:
        return (value / self._scale(inputs)).astype(value.dtype)

    def backward(self, value: Any, *inputs: Any) -> Tensor:
        return (value * self._scale(inputs)).astype(value.dtype)

    def log_jac_det(self, value: Any, *inputs: Any) -> Tensor:
        return pt.log(self._scale(inputs))


def with_candidates(fit: Fit, candidates: Candidates) -> tuple[Model, list[str]]:
    """The model with every candidate relation, and those relations' coefficients."""
    space = Space(fit, candidates, (), ())
    for (parameter, column), reason in space.skipped.items():
        warnings.warn(f"{column} on {parameter} is left out: {reason}.", stacklevel=3)
    if len({r.pair for r in space.relations}) < len(space.relations) or not space.relations:
        raise ValueError(
            "select= takes covariates that vary, with one form of each for a parameter."
        )
    names = [name for r in space.relations for name in r.term.coefficient_names(r.parameter)]
    return space.model(frozenset(range(len(space.relations)))), list(dict.fromkeys(names))


def declare_horseshoe(
    population: Population, names: list[str], expected: float | None
) -> dict[str, Tensor]:
    """The coefficients ``names``, of which about ``expected`` are thought to matter."""
    expected = max(1.0, len(names) / 10) if expected is None else expected
    if not expected > 0:
        raise ValueError(f"expected_relations must be positive, not {expected}.")
    sizes = coefficient_units(population)
    # The labels of horseshoe_z tell a simulation which terms the coefficients belong to.
    coords = {"relation": names, TERM_DIMENSION: term_labels(population.model, names)}
    pm.modelcontext(None).add_coords(coords)
    sparsity = (
        expected / max(len(names) - expected, 1.0) * _USUAL_OMEGA / np.sqrt(population.n_subjects)
    )
    overall = pm.HalfCauchy("horseshoe_global", sparsity)
    own = pm.HalfCauchy("horseshoe_local", 1.0, dims="relation")
    slab = pm.InverseGamma("horseshoe_slab", _SLAB_DEGREES / 2, _SLAB_DEGREES / 2 * _SLAB**2)
    width = (1 / (overall * own) ** 2 + 1 / slab) ** -0.5
    partly = _PartlyCentred(_USUAL_OMEGA / np.sqrt(population.n_subjects))
    effects = pm.Normal(
        "standardized_effect", 0.0, width, dims="relation", default_transform=partly
    )
    pm.Deterministic("horseshoe_z", effects / width, dims=TERM_DIMENSION)
    return {
        name: pm.Deterministic(variable_name(name), pt.as_tensor(effects[k] * sizes[name]))
        for k, name in enumerate(names)
    }


def selection(idata: xr.DataTree, *, relevance: float = 0.05, ci_prob: float = 0.9) -> pd.DataFrame:
    """The coefficients of ``to_pymc(fit, select=...)``, and the probability that each matters.

    A relation matters if one standard deviation of its covariate moves the parameter by more than
    ``relevance``: 0.05 is about 5% of a log-normal one.
    """
    posterior: Any = idata["posterior"]
    if "standardized_effect" not in posterior:
        raise ValueError(
            "These draws have no horseshoe. Sample from nl.to_pymc(fit, select=[...])."
        )
    effects, rows = posterior["standardized_effect"], {}
    for name in effects.relation.values:
        draws, own = posterior[variable_name(name)].values, effects.sel(relation=name).values
        lower, upper = np.quantile(draws, interval_ends(ci_prob))
        rows[name] = [
            draws.mean(),
            draws.std(),
            lower,
            upper,
            own.mean(),
            np.mean(abs(own) > relevance),
        ]
    columns = ["mean", "sd", "lower", "upper", "per_sd", "probability"]
    table = pd.DataFrame(rows.values(), pd.Index(rows, name="coefficient"), columns)
    return table.sort_values("probability", ascending=False, kind="stable")
