"""Fit the proposals to what a cloud's weights show."""

import numpy as np

from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.engine.information import data_information
from nlme_pymc.engine.kernels import importance
from nlme_pymc.inference.gaussian import Conditioned, cholesky, outer, symmetric
from nlme_pymc.inference.importance.cloud import Weighted
from nlme_pymc.inference.importance.proposal import NEW_SHARE, Proposal
from nlme_pymc.inference.importance.scores import INFORMED

# Steps of EM on one cloud's points. More would fit their noise.
_EM_STEPS = 3
# A subject that needs more points than this for each effective one gets another component.
ROUGH = 4.0
# A subject is nearly normal if a line leaves less than this share of its gradients' variance.
_NEARLY_NORMAL = 0.2


def _refitted_mixtures(weighted: Weighted, start: Proposal, subjects: np.ndarray) -> Proposal:
    cloud, fitted, n = weighted.cloud, start, start.centres.shape[2]
    for _ in range(_EM_STEPS):
        whiteners = np.linalg.inv(cholesky(fitted.covariances))
        with np.errstate(divide="ignore"):
            heights = np.log(fitted.shares) + np.log(np.diagonal(whiteners, 0, 2, 3)).sum(axis=2)
        sums = np.zeros((*heights.shape, n + 1, n + 1))
        cloud.threads.run(
            importance.apportion, len(subjects), subjects, cloud.starts, cloud.points,
            weighted.weights, *map(np.ascontiguousarray, (fitted.centres, whiteners, heights)), sums,
        )  # fmt: skip
        shares, squares = sums[..., n, n] + 1e-100, sums[..., 0, n] + 1e-100
        shifts, lower = sums[..., n, :n] / shares[..., None], sums[..., :n, :n]
        products = (lower + np.tril(lower, -1).mT) / shares[..., None, None]
        fitted = start.blended(
            fitted.centres + shifts, products - outer(shifts, shifts), shares**2 / squares
        )
        doubt = start.doubt(weighted.effective_sizes[subjects, None])
        fitted = fitted.with_shares(shares + doubt * (start.shares - shares))
    return fitted


def _with_heaviest_points(
    compiled: CompiledModel, weighted: Weighted, sizes: np.ndarray
) -> Proposal:
    """A new component at each rough subject's heaviest point (Raftery and Bao 2010). Its shape is
    the curvature there, which follows a bending ridge."""
    cloud, distribution, proposal = weighted.cloud, weighted.distribution, weighted.cloud.proposal
    enough = cloud.counts >= proposal.least_points
    rough = np.flatnonzero(enough & (weighted.responsibilities * cloud.counts > ROUGH * sizes))
    if not len(rough):
        return proposal
    positions = proposal.main[0]
    for subject in rough:
        start, end = cloud.starts[subject : subject + 2]
        positions[subject] = cloud.points[
            : positions.shape[1], start + weighted.weights[start:end].argmax()
        ]
    information = data_information(
        compiled, distribution.complete(positions), distribution.segments
    )
    covariances = Conditioned(information[rough], distribution.take(rough)).covariance
    return proposal.with_components(
        rough, positions[rough], covariances, np.full(len(rough), NEW_SHARE)
    )


def _matched(weighted: Weighted) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each subject's mean and covariance, and how many effective points they are worth.

    Gradients give them by regression on the positions, which is exact for a normal distribution.
    Plain moments would need thousands of points for twenty random effects.
    """
    distribution, sizes, (centre, covariance) = (
        weighted.distribution,
        weighted.effective_sizes,
        weighted.moments,
    )
    r = len(distribution.random)
    if not weighted.cloud.has_gradients or not r:
        return centre, covariance, sizes
    (means, halves), root = weighted.standard_sums, cholesky(weighted.cloud.proposal.covariance)
    # In terms in which the proposal is standard, and counts as one point in each direction.
    scale, z, d = distribution.inverse_root @ root, slice(r), slice(r, 2 * r)
    inverse, products, ridge = (
        np.linalg.inv(scale),
        halves.sum(axis=1),
        np.eye(r) / sizes[:, None, None] ** 2,
    )
    of_positions, of_both = (
        inverse @ products[:, z, z] @ inverse.mT,
        inverse @ products[:, z, d] @ scale,
    )
    slopes = np.linalg.solve(of_positions + ridge, ridge - of_both)
    precisions, axes = np.linalg.eigh(symmetric(slopes))
    of_gradients, explained = scale.mT @ products[:, d, d] @ scale + ridge, slopes.mT @ of_both
    residual = of_gradients + explained + explained.mT + slopes.mT @ of_positions @ slopes
    unexplained = np.trace(np.linalg.solve(of_gradients, residual), axis1=1, axis2=2) / r
    normal = (unexplained < _NEARLY_NORMAL) & (precisions[:, 0] > INFORMED) & (2 * sizes > r)
    axes = root @ axes / np.sqrt(np.where(normal[:, None], precisions, 1.0))[:, None]
    fitted = axes @ axes.mT
    shift = np.matvec(fitted, np.vecmat(means[:, d], distribution.inverse_root))
    return (
        centre + normal[:, None] * shift,
        np.where(normal[:, None, None], fitted, covariance),
        np.where(normal, sizes / unexplained, sizes),
    )


def adapted(compiled: CompiledModel, weighted: Weighted) -> Proposal:
    matched = _matched(weighted)
    proposal = _with_heaviest_points(compiled, weighted, matched[2])
    unevenness = weighted.cloud.counts / weighted.effective_sizes - 1
    proposal = proposal._replace(roughness=weighted.responsibilities * unevenness)
    new = proposal.blended(*(part[:, None] for part in matched))
    if len(mixed := np.flatnonzero(proposal.n_components > 1)):
        new = new._replace(shares=new.shares.copy())
        for array, rows in zip(new, _refitted_mixtures(weighted, proposal.take(mixed), mixed)):
            array[mixed] = rows
    return new
