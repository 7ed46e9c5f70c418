"""Predictions at given individual values, and for typical subjects."""

import numpy as np
import pandas as pd
import pymc as pm

from nlme_pymc.data.records import Data
from nlme_pymc.engine.compiled import REPORTING_TOLERANCE, CompiledModel
from nlme_pymc.model.distribution import PopulationDistribution
from nlme_pymc.model.endpoints import observed_by
from nlme_pymc.model.model import Model
from nlme_pymc.model.population import Population
from nlme_pymc.results.replicates import replicate
from nlme_pymc.splitting.assembly import as_model


def labelled_rows(compiled: CompiledModel) -> pd.DataFrame:
    """One row for each observation, in file order, under the index of its source row."""
    data, rows = compiled.data, compiled.data.observations
    columns = {
        "ID": compiled.data.subjects[compiled.subject],
        **(
            {"OCC": data.column(data.roles["occ"])[data.records.observed].to_numpy()}
            if "occ" in data.roles
            else {}
        ),
        "TIME": rows.time.to_numpy(),
        "endpoint": np.array(list(compiled.model.observations))[compiled.endpoint],
        "DV": rows.dv.to_numpy(),
    }
    return pd.DataFrame(columns, rows.index)


def expected_values(compiled: CompiledModel, x: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """What each observation's model predicts, with one ``x`` for each subject."""
    replicates, predictions = (
        replicate(compiled, x[None], segments),
        np.empty(len(compiled.subject)),
    )
    observed = compiled.data.observations.dv.to_numpy()[:, None]
    for endpoint in compiled.endpoints:
        predictions[endpoint.rows] = replicates.expected(endpoint, observed)[:, 0]
    return predictions


def typical_values(compiled: CompiledModel, distribution: PopulationDistribution) -> np.ndarray:
    """PRED. That of a mixture is the average of its classes', by their shares."""
    shares, shifts = distribution.mixing or (np.ones(1), np.zeros(1))
    each = [
        expected_values(compiled, distribution.means + s, distribution.segments) for s in shifts
    ]
    return np.asarray(shares @ each)


def predict(model: Model | pm.Model, data: Data) -> pd.DataFrame:
    """``PRED``, the prediction with each subject's covariates and no random effects.

    There is one row for each observation, in file order, indexed by its source row. For an
    observation model that is a PyMC distribution, ``PRED`` is its mean.
    """
    model = as_model(model, data)
    population = Population(model, observed_by(model, data))
    compiled, distribution = (
        CompiledModel(population, None, REPORTING_TOLERANCE),
        population.distribution(population.start),
    )
    return labelled_rows(compiled).assign(PRED=typical_values(compiled, distribution))
