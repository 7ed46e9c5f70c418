"""ArviZ's groups about the observations, from draws of the subjects."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.engine.endpoints import Endpoint
from nlme_pymc.results.replicates import Replicates
from nlme_pymc.results.sampling import Sampler

# Beyond this many values in a group, it takes evenly spaced draws.
_MOST_VALUES = 5_000_000


def row_labels(observations: pd.DataFrame, endpoint: Endpoint) -> np.ndarray:
    """The source rows' own, unless those repeat."""
    index = observations.index[endpoint.rows]
    return index.to_numpy() if index.is_unique else endpoint.rows


def observation_groups(
    compiled: CompiledModel, x: np.ndarray, segments: np.ndarray, names: Mapping[str, str],
    rng: np.random.Generator,
) -> dict[str, xr.Dataset]:  # fmt: skip
    """``x`` and ``segments`` have chain and draw as their first axes. Each endpoint is a variable by
    its entry in ``names``, along ``<name>_row``."""
    rows, (chains, draws) = compiled.data.observations, x.shape[:2]
    kept = np.arange(0, draws, -(-chains * draws * len(rows) // _MOST_VALUES))
    channels = np.empty((len(rows), compiled.graph.n_channels, chains * len(kept)))
    scores = np.empty(channels.shape[::2])
    for k, (chain, draw) in enumerate((c, d) for c in range(chains) for d in kept):
        table = compiled.tabulate(x[chain, draw], np.array(segments[chain, draw]), scores=True)
        channels[..., k], scores[:, k] = table.channels[..., 0], table.scores[:, 0]
    replicates = Replicates(channels, x[:, kept, 0].reshape(-1, x.shape[-1]).T)
    endpoints = [endpoint for endpoint in compiled.endpoints if len(endpoint.rows)]

    def group(values: Mapping[str, np.ndarray]) -> xr.Dataset:
        """From each endpoint's rows, or rows by replicates."""
        dataset = xr.Dataset()
        for endpoint in (each for each in endpoints if each.name in values):
            name, own, value = names[endpoint.name], rows.iloc[endpoint.rows], values[endpoint.name]
            dim, coords = f"{name}_row", {}
            if value.ndim == 2:
                value = value.T.reshape(chains, len(kept), -1)
                coords = {"chain": np.arange(chains), "draw": kept}
            dims = (*coords, dim)
            labels = {
                f"{name}_time": (dim, own.time.to_numpy()),
                f"{name}_subject": (dim, compiled.data.subjects[own.subject].to_numpy()),
            }
            dataset[name] = xr.DataArray(
                value, coords | {dim: row_labels(rows, endpoint)} | labels, dims
            )
        return dataset

    observed = rows.dv.to_numpy()
    groups = {
        "observed_data": {e.name: observed[e.rows] for e in endpoints},
        "log_likelihood": {e.name: scores[e.rows] for e in endpoints},
        "individual_predictions": {
            e.name: replicates.expected(e, observed[:, None]) for e in endpoints
        },
    }
    if all(endpoint.observation.can_be_drawn for endpoint in endpoints):
        drawn = (sampler := Sampler(compiled, rng))(replicates)
        groups["posterior_predictive"] = {e.name: drawn[e.rows] for e in sampler.endpoints}
    return {name: group(values) for name, values in groups.items() if values}
