"""Each subject's most probable random effects, by BFGS on all subjects at once."""

import numpy as np

from nlme_pymc.engine.chains import complete, precisions
from nlme_pymc.engine.study import Study
from nlme_pymc.estimation.cloud import Proposal
from nlme_pymc.model.population import Prior

_MAX_EVALUATIONS = 400


def conditional_modes(
    study: Study, random: np.ndarray, prior: Prior, proposal: Proposal
) -> np.ndarray:
    """Climb from each subject's conditional mean, and from either side of it; keep the best peak.

    The line search brackets a step that meets the weak Wolfe conditions, which lets BFGS settle on
    the ridges that a lag time leaves in the likelihood (Lewis and Overton 2013).
    """
    if not len(random):
        return proposal.centre
    variances, axes = np.linalg.eigh(proposal.covariance)
    longest = axes[:, None, :, -1] * np.sqrt(variances[:, None, -1:])
    starts = proposal.centre[:, None] + np.array([[0.0], [1.0], [-1.0]]) * longest
    n_subjects, n_starts, size = starts.shape
    owner = np.repeat(np.arange(n_subjects), n_starts)
    precision = np.broadcast_to(precisions(prior), proposal.covariance.shape)

    def objective(rows: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        subjects = owner[rows]
        x = complete(prior.means[subjects], random, positions)
        values, gradients = study.evaluate(x, subjects, prior.segments)
        eta = positions - prior.means[subjects][:, random]
        pull = np.matvec(precision[subjects], eta)
        return 0.5 * np.vecdot(pull, eta) - values, pull - gradients[:, random]

    position, inverse = starts.reshape(len(owner), size).copy(), proposal.covariance[owner]
    value, gradient = objective(np.arange(len(owner)), position)
    direction = -np.matvec(inverse, gradient)
    step, low, high = np.ones(len(owner)), np.zeros(len(owner)), np.full(len(owner), np.inf)
    for _ in range(_MAX_EVALUATIONS):
        slope = np.vecdot(gradient, direction)
        rows = np.flatnonzero((-slope * np.minimum(high - low, 1.0) > 1e-11) & np.isfinite(value))
        if not len(rows):
            break
        move = step[rows, None] * direction[rows]
        new_value, new_gradient = objective(rows, position[rows] + move)
        falls = new_value <= value[rows] + 1e-4 * step[rows] * slope[rows]
        flattens = np.vecdot(new_gradient, direction[rows]) >= 0.9 * slope[rows]
        high[rows[~falls]], low[rows[falls]] = step[rows[~falls]], step[rows[falls]]
        step = np.where(np.isfinite(high), 0.5 * (low + high), 2 * step)
        taken = falls & flattens
        rows, move, change = rows[taken], move[taken], (new_gradient - gradient[rows])[taken]
        position[rows] += move
        value[rows], gradient[rows] = new_value[taken], new_gradient[taken]
        scaled = move / np.vecdot(move, change)[:, None]
        turn = np.eye(size) - scaled[:, :, None] * change[:, None]
        inverse[rows] = turn @ inverse[rows] @ turn.mT + scaled[:, :, None] * move[:, None]
        direction[rows] = -np.matvec(inverse[rows], gradient[rows])
        step[rows], low[rows], high[rows] = 1.0, 0.0, np.inf
    best = value.reshape(n_subjects, n_starts).argmin(axis=1)
    return position.reshape(starts.shape)[np.arange(n_subjects), best]
