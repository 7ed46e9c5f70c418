"""What each covariate does to the parameters and to exposure."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.graph.traversal import explicit_graph_inputs

from nlme_pymc.covariates.frem.result import Frem
from nlme_pymc.data.designs import Dose, Regimen, design
from nlme_pymc.data.records import Data
from nlme_pymc.inference.checks import check_counts
from nlme_pymc.inference.solution import Seed
from nlme_pymc.model.individual import at_first_record, depending_on
from nlme_pymc.model.model import Model
from nlme_pymc.model.population import Population
from nlme_pymc.model.programs import Program
from nlme_pymc.model.terms import Linear, Term
from nlme_pymc.results.replicates import check_size
from nlme_pymc.results.uncertainty import with_uncertainty
from nlme_pymc.simulation.exposure import (
    measure,
)
from nlme_pymc.simulation.sources import (
    Source,
    Uncertain,
    draw_thetas,
    model_and_data,
    refuse_other_references,
    with_posterior,
)


def usual_regimen(data: Data) -> tuple[Dose | None, float]:
    """The study's median dose, at steady state if it is repeated; and how long it is followed."""
    doses = data.records[data.records.evid.isin([1, 4]) & (data.records.amt > 0)]
    if doses.empty:
        return None, 0.0
    row = doses.sort_values("amt").iloc[len(doses) // 2]
    gaps = doses.ii.where(doses.ii > 0, doses.groupby("subject").time.diff())
    every = float(gaps[gaps > 0].median()) if (gaps > 0).mean() >= 0.5 else 0.0
    dose = Dose(row.amt, 0.0, every, 1, every > 0, row.rate, row.dur, row.cmt)
    return dose, every or float(data.observations.time.max() - doses.time.min())


def _described(regimen: Regimen, length: float) -> str:
    if not isinstance(regimen, Dose):
        return "the given regimen"
    if regimen.every:
        return (
            f"{regimen.amount:g} every {regimen.every:g}{' at steady state' * regimen.steady_state}"
        )
    return f"a dose of {regimen.amount:g}, followed for {length:g}"


def covariates_of(model: Model) -> dict[str, Term]:
    """A term for each column that has an effect, through one or through a parameter's formula."""
    read = {variable.name for variable in explicit_graph_inputs(model.trace.formulas.values())}
    if isinstance(model.structure, Program):
        # A user's PyMC model makes no difference between its structure and its formulas.
        read |= set(model.regressors)
    terms: dict[str, Term] = {c: Linear(c) for c in model.regressors if c in read}
    return terms | {term.column: term for own in model.effects.values() for term in own}


def _scenarios(model: Model, data: Data) -> pd.DataFrame:
    """The reference subject, and then that subject with one covariate changed."""
    terms = {column: term.resolve(data) for column, term in covariates_of(model).items()}
    reference: dict[str, Any] = {c: np.median(data.numeric(c)) for c in model.regressors}
    reference |= {column: term.reference_value for column, term in terms.items()}
    rows = {("reference", ""): reference}
    for column, term in terms.items():
        rows |= {
            (column, at): reference | {column: value}
            for at, value in term.shown_values(data).items()
        }
    return pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=["covariate", "at"]))


def _quantities(
    population: Population, thetas: np.ndarray, output: str | None, end: float | None, *, dosed: bool
) -> dict[str, np.ndarray]:  # fmt: skip
    """The parameters that have covariates, and the exposures, by draw and scenario."""
    model, quantities = population.model, {}
    x = np.array([population.distribution(theta).means for theta in thetas])
    values = at_first_record(population, thetas[0], list(np.moveaxis(x, -1, 0)))
    for name in depending_on(model, {*model.regressors, *(name for name, _ in model.relations)}):
        is_logarithm = model.parameters[name].scale.family == "logarithm"
        quantities[f"exp({name})" if is_logarithm else name] = (
            np.exp(values[name]) if is_logarithm else values[name]
        )
    if dosed and model.trace.structure.system.takes_doses:
        measured = measure(population, x, thetas, output, None if end is None else 0.0, end)
        for name in ("AUC", "Cmax", "trough"):
            quantities[name] = measured[name].to_numpy().reshape(x.shape[:2])
    return quantities


def _ratios(quantities: dict[str, np.ndarray], scenarios: pd.Index, ci_prob: float) -> pd.DataFrame:
    """Each scenario over the first: in the first draw, and with an interval from the others."""
    ratios = np.stack([values[:, 1:] / values[:, :1] for values in quantities.values()], axis=1)
    index = pd.MultiIndex.from_tuples(
        [(name, *key) for name in quantities for key in scenarios[1:]],
        names=["quantity", "covariate", "at"],
    )
    return with_uncertainty(ratios[0], ratios[1:], index, ci_prob, "ratio")


def _one_at_a_time(frem: Frem, data: Data | None, options: dict[str, Any]) -> pd.DataFrame:
    """Each covariate's rows, from the model in which it is the only one known."""
    tables = {
        term.column: covariate_effects(frem.given(term), data, **options)
        for term in frem.covariates.terms
    }
    table = pd.concat(
        [rows.xs(column, level="covariate", drop_level=False) for column, rows in tables.items()]
    )
    table.attrs = next(iter(tables.values())).attrs
    return table.loc[table.index.unique("quantity")]


def covariate_effects(
    source: Source,
    data: Data | None = None,
    *,
    doses: Regimen | None = None,
    end: float | None = None,
    output: str | None = None,
    uncertainty: Uncertain = True,
    draws: int = 400,
    ci_prob: float = 0.9,
    random_seed: Seed = None,
) -> pd.DataFrame:
    """Ratios of parameters, AUC, Cmax and trough to those of a reference subject, with intervals.

    The reference has each covariate at its term's reference. One covariate at a time is then put at
    its 5th and 95th percentile, or at each level. For a FREM, each is the only one known.

    Parameters
    ----------
    doses, end
        The regimen, and the end of the window. The default is the study's median dose: at steady
        state over one interval if doses are repeated, else once, for as long as the study lasted.
    uncertainty
        True, or another source of draws as for `simulate`.
    """
    check_counts(draws=draws)
    if isinstance(source, Frem):
        options: Any = {"doses": doses, "end": end, "output": output, "uncertainty": uncertainty}
        options |= {"draws": draws, "ci_prob": ci_prob, "random_seed": random_seed}
        return _one_at_a_time(source, data, options)
    source, uncertainty = with_posterior(source, uncertainty)
    model, data = model_and_data(source, data)
    refuse_other_references(source, uncertainty, data)
    if not covariates_of(model):
        raise ValueError("The model has no covariate effects to show.")
    scenarios, (usual, length) = _scenarios(model, data), usual_regimen(data)
    regimen = doses or usual or ()
    study = design(
        regimen, times=[0.0, end or length or 1.0], subjects=scenarios.reset_index(drop=True)
    )
    population = Population(model, study)
    if model.latent:
        population = population.assigned(scenarios[model.latent.column].to_numpy(int) - 1)
    check_size(draws, len(scenarios) * population.size)
    rng = np.random.default_rng(random_seed)
    thetas = draw_thetas(
        model if isinstance(source, Model) else source, population, draws, uncertainty, rng
    )
    centre = np.median(thetas, axis=0) if isinstance(uncertainty, xr.DataTree) else population.start
    quantities = _quantities(
        population, np.array([centre, *thetas]), output, end, dosed=bool(regimen)
    )
    if not quantities:
        raise ValueError(
            "The covariates act on no subject's parameter, and there are no doses, so there is no ratio "
            "to show. Their effects are in fit.summary()."
        )
    table = _ratios(quantities, scenarios.index, ci_prob)
    table.attrs["ci_prob"] = ci_prob
    if "AUC" in quantities:
        table.attrs["regimen"] = _described(regimen, end or length)
    return table
