"""Where the chains begin, or why they cannot."""

import numpy as np

from nlme_pymc.data.cells import place
from nlme_pymc.dynamics.solver.layout import FAILURES
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.inference.checks import EstimationError
from nlme_pymc.inference.modes import CAUTION, climb
from nlme_pymc.model.distribution import PopulationDistribution
from nlme_pymc.model.errors import Error

# Draws for a subject whose typical values are hopeless, and then for one that still has no likelihood.
_TRIES = (24, 400)
# Hopeless is a log-likelihood below minus this for each observation: residuals of some 45 SDs.
_HOPELESS = 1000.0


def starting_positions(
    compiled: CompiledModel,
    distribution: PopulationDistribution,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each subject's conditional mode, roughly. Chains that began far from their data would let
    the residual error grow until it explained everything."""
    if np.isnan(compiled.data.observations.dv).any():
        raise ValueError(
            "These data are a design, with no observed values. Name their column with dv='...' "
            "when reading, or add simulated ones with data.with_observations(rows.DV)."
        )
    random, subjects = distribution.random, np.arange(len(distribution.means))
    positions = distribution.centres.copy()
    roots = np.broadcast_to(distribution.root, (len(subjects), len(random), len(random)))
    values = compiled.evaluate(distribution.means, subjects, distribution.segments)[0]
    for count in _TRIES:
        # Typical values are kept unless they are hopeless, so that subjects start in one basin.
        lost = subjects[
            values < -_HOPELESS * np.diff(compiled.starts)
            if count == _TRIES[0]
            else np.isinf(values)
        ]
        noise = rng.standard_normal((len(lost), count, len(random)))
        tries = distribution.centres[lost, None] + noise @ roots[lost].mT
        x = distribution.take(lost).complete(tries)
        found = compiled.evaluate(x, lost[:, None], distribution.segments)[0]
        better = found.max(axis=1) > values[lost]
        positions[lost[better]] = tries[better, found[better].argmax(axis=1)]
        values[lost] = np.maximum(values[lost], found.max(axis=1))
    if np.isinf(values).any():
        raise EstimationError(_explain(compiled, distribution, subjects[np.isinf(values)]))
    if not len(random):
        return positions
    return climb(compiled, distribution, subjects, positions, CAUTION * roots @ roots.mT).positions


def refuse_failures(compiled: CompiledModel, failures: np.ndarray) -> None:
    if failures.any():
        subject = int(np.argmax(failures > 0))
        raise EstimationError(
            f"The model cannot be solved for subject {compiled.data.subjects[subject]}: "
            f"{FAILURES[failures[subject]]}. Check the equations and the values."
        )


def _explain(
    compiled: CompiledModel, distribution: PopulationDistribution, subjects: np.ndarray
) -> str:
    table = compiled.tabulate(distribution.means, distribution.segments, scores=True)
    refuse_failures(
        compiled, table.failures * np.isin(np.arange(len(distribution.means)), subjects)
    )
    bad = np.flatnonzero(
        np.isin(compiled.subject, subjects) & ~np.isfinite(table.scores).all(axis=1)
    )
    rows, k = compiled.data.observations, bad[0] if len(bad) else compiled.starts[subjects[0]]
    endpoint, observation = list(compiled.model.observations.items())[compiled.endpoint[k]]
    channels = dict(zip(compiled.model.trace.channels, table.channels[k, :, 0], strict=True))
    inputs = {name: channels[name] for name in observation.arguments(endpoint)}
    remedy = "Change the starting values, or correct the row."
    if isinstance(observation, Error) and not next(iter(inputs.values())):
        remedy = (
            "This error model has no spread at a prediction of 0. Give it an additive part, as in "
            "nl.error(add=..., prop=...), or leave such rows out with MDV=1, or model a baseline."
        )
    elif np.isfinite(table.scores[k, 0]):
        remedy = "It is the gradient that is not finite. Look for a root or a power of 0."
    return (
        f"The starting values give no finite likelihood at {place(rows.index, k)} (subject "
        f"{compiled.data.subjects[compiled.subject[k]]}, time {rows.time.iloc[k]:g}; "
        f"{len(bad)} such rows in all): DV is {rows.dv.iloc[k]:g} where "
        f"{', '.join(f'{name} is {value:g}' for name, value in inputs.items())}. {remedy}"
    )
