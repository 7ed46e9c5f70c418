"""Fits of the same observations, side by side."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from nlme_pymc.model.errors import Error
from nlme_pymc.results.fit import Fit
from nlme_pymc.results.likelihood import Method


def _constants(fit: Fit) -> float:
    """What NONMEM leaves out of -2LL: each normal density's constant, and a transformation's."""
    rows, total = fit.data.observations, 0.0
    for endpoint in fit.individuals.compiled.endpoints:
        if isinstance(error := endpoint.observation, Error) and error.is_normal:
            values = rows.iloc[endpoint.rows].query("cens == 0").dv.to_numpy()
            total += np.sum(
                np.log(2 * np.pi) - 2 * np.log(error.normal_scale(values)[1] + 0 * values)
            )
    return float(total)


def compare(
    fits: Mapping[str, Fit] | Sequence[Fit], *, method: Method = "importance"
) -> pd.DataFrame:
    """One row for each fit. ``delta`` and ``delta_bicc`` are differences from the first.

    ``ofv`` is NONMEM's objective function value, which does not compare between a log-normal
    error and another. Fits with one ``random_seed`` share part of their
    Monte Carlo error, and ``delta_mc_error`` allows for that.
    The priors' ``penalty`` is in no other column.
    """
    named = dict(fits) if isinstance(fits, Mapping) else dict(enumerate(fits))
    if not named or not all(isinstance(fit, Fit) for fit in named.values()):
        raise TypeError("compare takes a list of fits, or a dict of them by name.")
    first, rows = next(iter(named.values())), []
    columns = ["subject", "time", "dv", "cens"]
    for name, fit in named.items():
        if not np.array_equal(fit.data.observations[columns], first.data.observations[columns]):
            raise ValueError(
                f"Fit {name!r} has other observations than the first, so no comparison holds."
            )
        own, base = fit.likelihood(method), first.likelihood(method)
        paired = np.linalg.norm(fit.solution.block_errors - first.solution.block_errors)
        rows.append(
            {
                "minus2ll": own.minus2ll,
                "mc_error": own.mc_error,
                "ofv": own.minus2ll - _constants(fit),
                "delta": own.minus2ll - base.minus2ll,
                "delta_mc_error": paired if method == "importance" else 0.0,
                "n_parameters": own.n_parameters,
                "aic": own.aic,
                "bic": own.bic,
                "bicc": own.bicc,
                "delta_bicc": own.bicc - base.bicc,
                "converged": fit.converged,
            }
            | ({"penalty": own.penalty} if any(f.start.priors for f in named.values()) else {})
        )
    return pd.DataFrame(rows, pd.Index(list(named), name="fit"))
