"""Where the chains begin, or why they cannot."""

import numpy as np

from nlme_pymc.data.cells import place
from nlme_pymc.dynamics.solver.layout import FAILURES
from nlme_pymc.engine.chains import complete
from nlme_pymc.engine.study import Study
from nlme_pymc.model.observations import Error
from nlme_pymc.model.population import Prior

_TRIES = 200


def starting_positions(
    study: Study, random: np.ndarray, prior: Prior, rng: np.random.Generator
) -> np.ndarray:
    """Each subject's typical values or, where its data rule those out, a draw from the prior."""
    if np.isnan(study.data.observations.dv).any():
        raise ValueError(
            "These data are a design, with no observed values. Name them with dv='...'."
        )
    positions, subjects = prior.means[:, random], np.arange(len(prior.means))
    stuck = subjects[np.isinf(study.evaluate(prior.means, subjects, prior.segments)[0])]
    if len(stuck):
        shape = (len(subjects), len(random), len(random))
        roots = np.broadcast_to(np.linalg.cholesky(prior.covariance), shape)[stuck]
        noise = rng.standard_normal((len(stuck), _TRIES, len(random)))
        tries = positions[stuck, None] + noise @ roots.swapaxes(1, 2)
        x = complete(prior.means[stuck], random, tries)
        values = study.evaluate(x, stuck[:, None], prior.segments)[0]
        if len(hopeless := stuck[np.isinf(values).all(axis=1)]):
            raise ValueError(_explain(study, prior, hopeless))
        positions[stuck] = tries[np.arange(len(stuck)), values.argmax(axis=1)]
    return positions


def refuse_failures(study: Study, failures: np.ndarray) -> None:
    if failures.any():
        subject = int(np.argmax(failures > 0))
        raise ValueError(
            f"The model cannot be solved for subject {study.data.subjects[subject]}: "
            f"{FAILURES[failures[subject]]}. Check the equations and the values."
        )


def _explain(study: Study, prior: Prior, subjects: np.ndarray) -> str:
    table = study.tabulate(prior.means, prior.segments, scores=True)
    refuse_failures(study, table.failures * np.isin(np.arange(len(prior.means)), subjects))
    bad = np.flatnonzero(np.isin(study.subject, subjects) & ~np.isfinite(table.scores).all(axis=1))
    rows, k = study.data.observations, bad[0] if len(bad) else study.starts[subjects[0]]
    endpoint, observation = list(study.model.observations.items())[study.endpoint[k]]
    channels = dict(zip(study.model.trace.channels, table.channels[k, :, 0], strict=True))
    inputs = {name: channels[name] for name in observation.arguments(endpoint)}
    remedy = "Change the starting values, or correct the row."
    if isinstance(observation, Error) and not any(inputs.values()):
        remedy = (
            "This error model has no spread at a prediction of 0. Give it an additive part, as in "
            "nl.error(add=..., prop=...), or leave such rows out with MDV=1, or model a baseline."
        )
    elif np.isfinite(table.scores[k, 0]):
        remedy = "It is the gradient that is not finite. Look for a root or a power of 0."
    return (
        f"The starting values give no finite likelihood at {place(rows.index, k)} (subject "
        f"{study.data.subjects[study.subject[k]]}, time {rows.time.iloc[k]:g}; "
        f"{len(bad)} such rows in all): DV is {rows.dv.iloc[k]:g} where "
        f"{', '.join(f'{name} is {value:g}' for name, value in inputs.items())}. {remedy}"
    )
