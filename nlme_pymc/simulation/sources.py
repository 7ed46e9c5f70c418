"""What can be simulated from: a model, a fit, a FREM, or posterior draws."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from nlme_pymc.covariates.frem.result import Frem
from nlme_pymc.covariates.frem.subset import Subset
from nlme_pymc.data.records import Data
from nlme_pymc.model.endpoints import observed_by
from nlme_pymc.model.model import Model
from nlme_pymc.model.population import Population
from nlme_pymc.model.term_text import TERM_DIMENSION
from nlme_pymc.results.assessment import UncertaintyMethod
from nlme_pymc.results.fit import Fit
from nlme_pymc.results.posterior import (
    posterior_of,
    refuse_surplus,
    sampled_values,
    with_sampled_terms,
)
from nlme_pymc.results.resampling import Bootstrap
from nlme_pymc.results.uncertainty import Uncertainty
from nlme_pymc.splitting.assembly import as_model


class Extended(NamedTuple):
    """A result's model with the further terms that a posterior has, and that result's data."""

    model: Model
    data: Data


type Source = Model | Fit | Frem | Subset | Extended
type Uncertain = bool | UncertaintyMethod | Bootstrap | Uncertainty | xr.DataTree | None


def with_posterior(source: Source, uncertainty: Uncertain) -> tuple[Source, Uncertain]:
    """The source that a posterior is of. A FREM takes the draws of its joint normal as its own,
    and any other source gains the terms that were under a horseshoe."""
    if isinstance(uncertainty, int | np.bool_ | str | Bootstrap | Uncertainty | None):
        return source, uncertainty
    posterior, source = (
        posterior_of(uncertainty),
        source.full if isinstance(source, Frem) else source,
    )
    if "joint_mean" in posterior:
        if not isinstance(source, Subset):
            raise ValueError(
                "These draws are of a FREM, whose covariate effects this source lacks. Pass that "
                "FREM, or frem.given(...)."
            )
        refuse_surplus(posterior, source.frem.start)
        return Subset(source.frem.with_posterior(uncertainty), source.terms), True
    if TERM_DIMENSION in posterior.coords:
        if isinstance(source, Model):
            return with_sampled_terms(source, uncertainty), uncertainty
        model, data = model_and_data(source, None)
        return Extended(with_sampled_terms(model, uncertainty), data), uncertainty
    return source, uncertainty


def model_and_data(source: Source, data: Data | None) -> tuple[Model, Data]:
    """The model with its references settled, and the data, by default the source's own."""
    source = source.full if isinstance(source, Frem) else source
    if isinstance(source, Fit | Subset | Extended):
        own = source.frem.data if isinstance(source, Subset) else source.data
        return source.model, observed_by(source.model, own if data is None else data)
    model = as_model(source, data)
    data = observed_by(model, data)  # type: ignore[arg-type]
    return model.resolve(data), data


def refuse_other_references(source: Source, uncertainty: Uncertain, data: Data) -> None:
    """A coefficient's draws hold only at the reference that the sampled study gave its term."""
    if not (isinstance(source, Model) and isinstance(uncertainty, xr.DataTree)):
        return
    columns = [t.column for terms in source.effects.values() for t in terms if t.ref is None]
    sampled = posterior_of(uncertainty).coords.get("subject", data.subjects)
    if columns and set(map(str, sampled.values)) != set(map(str, data.subjects)):
        raise ValueError(
            f"This model takes the reference of {columns[0]} from the data, which are not those "
            "that were sampled. Pass the fit, or model.resolve(sampled_data)."
        )


def draw_thetas(
    source: Source, population: Population, count: int, uncertainty: Uncertain,
    rng: np.random.Generator,
) -> np.ndarray:  # fmt: skip
    """``count`` rows of theta: the source's own, or draws of it, or draws from a posterior."""
    source = source.full if isinstance(source, Frem) else source
    values: dict[str, Any] = dict(population.model.values)
    if uncertainty is None:
        uncertainty = isinstance(source, Fit) and source.posterior is not None
    if isinstance(uncertainty, xr.DataTree):
        values = sampled_values(uncertainty, population)
        refuse_other_references(source, uncertainty, population.data)
    elif not uncertainty:
        return np.broadcast_to(population.start, (count, len(population.start)))
    elif isinstance(uncertainty, Bootstrap | Uncertainty):
        own = uncertainty.uncertainty() if isinstance(uncertainty, Bootstrap) else uncertainty
        if (
            own.population.names != population.names
            or own.population.model.effects != population.model.effects
        ):
            raise ValueError(
                "uncertainty= is of another model than this. Pass the fit that it came from."
            )
        return np.array(
            [
                population.nearest(dict(zip(population.names, row)))
                for row in own.population.natural(own.draw(count, rng))
            ]
        )
    elif isinstance(source, Subset):
        if isinstance(uncertainty, str):
            raise ValueError(
                f"A FREM's method is chosen when it is estimated. Pass method={uncertainty!r} to "
                "nl.frem, and uncertainty=True here."
            )
        estimate = source.frem.estimate
        values |= source.values(source.model, estimate.draws, estimate.value_draws)
    elif isinstance(source, Fit):
        return source.uncertainty(uncertainty if isinstance(uncertainty, str) else None).draw(
            count, rng
        )
    else:
        raise ValueError(
            "A model has no uncertainty of its own. Pass a fit or a FREM, a posterior as "
            "uncertainty=, or uncertainty=False."
        )
    table = np.column_stack(np.broadcast_arrays(*values.values()))
    rows = table[rng.choice(len(table), count, replace=count > len(table))]
    return np.array([population.unconstrained(dict(zip(values, row))) for row in rows])
