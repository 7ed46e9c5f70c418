"""Check that a loaded result gives the likelihoods that it gave when it was saved."""

import warnings
from dataclasses import replace

import numpy as np
from pytensor.graph.traversal import explicit_graph_inputs

from nlme_pymc.covariates.frem.result import Frem
from nlme_pymc.dynamics.routing import all_routes
from nlme_pymc.io.document import Document, shaped
from nlme_pymc.model.model import Model
from nlme_pymc.model.population import Population
from nlme_pymc.results.fingerprint import fingerprint, same_equations
from nlme_pymc.results.fit import Fit


def _with_gaps_filled(frem: Frem) -> Model:
    """A FREM's covariates may be missing, and an ordinary model's may not."""
    effects = {
        name: [replace(t, fill="ref") if np.isnan(t.basis(frem.data)).any() else t for t in terms]
        for name, terms in frem.start.effects.items()
    }
    return frem.start.with_only_effects(effects)


def _log_likelihoods(result: Fit | Frem) -> np.ndarray:
    if isinstance(result, Fit):
        return result.fingerprint
    population = Population(_with_gaps_filled(result), result.data)
    distribution = population.distribution(population.start)
    centres = distribution.means[:, population.random]
    return fingerprint(population, distribution, centres, distribution.covariance[None])


def write_fingerprint(result: Fit | Frem) -> Document:
    return {"log_likelihoods": _log_likelihoods(result), "exempt": []}


def _changed_rules(model: Model) -> set[tuple[str, str | None]]:
    """The exemptions that apply to a model. Only its functions can tell, and a file has none."""
    routes = all_routes(model.trace.structure.system)
    options = [x for r in routes for x in (r.bioavailability, r.rate, r.duration, r.zero_order)]
    inputs = explicit_graph_inputs([x for x in options if x is not None])
    discrete = [name for name, each in model.observations.items() if each.is_discrete]
    return {("dosing", x.name) for x in inputs} | {("censoring", name) for name in discrete}


def check_fingerprint(
    document: Document, result: Fit | Frem, bases: list[tuple[np.ndarray, np.ndarray]]
) -> None:
    """Refuse a difference that the user's functions must have made, and warn of any other."""
    now, names = _log_likelihoods(result), " or ".join(document["functions"])
    then = shaped(document["fingerprint"]["log_likelihoods"], *now.shape)
    checked = np.ones(len(now), bool)
    for exemption in document["fingerprint"]["exempt"]:
        if (exemption["rule"], exemption["name"]) in _changed_rules(result.start):
            checked[exemption["subjects"]] = False
    pairs = [(now[checked], then[checked]), *bases]
    if names and not all(same_equations(result.start, *pair) for pair in pairs):
        raise ValueError("the numbers differ")
    if not same_equations(result.start, now, then):
        doubt = f", unless it is {names} that has changed" if names else ""
        warnings.warn(
            "This model's likelihood is not what it was when the result was saved, so neither are "
            "its modes and predictions. The cause is among the corrections under 'Run again' in "
            f"the changelog{doubt}. Fit it again. nl.load_tables(path) has the tables as they were.",
            stacklevel=3,
        )
