"""Subjects' expansions from weighted points and their gradients.

With ``x = m + L z`` and ``g`` the gradient of ``log p(y | x)``, the score in m is the conditional mean
of g, and that in L is the mean of ``g z'``. The gradient ``d = L' g - z`` of the conditional density
has mean 0, and ``d z'`` has mean ``-I`` (Stein's identities). So any multiple K of them can be taken
off. The K from regressing g on d leaves no error at all where the conditional is normal, and works as
well for a parameter with no variance as for one that the data pin down.
"""

import numpy as np

from nlme_pymc.inference.gaussian import Conditioned, Expansion, among, outer, symmetric
from nlme_pymc.inference.importance.cloud import Weighted
from nlme_pymc.inference.surrogate import SURE

# Weights see only the directions in which the data take at least this share off a variance.
INFORMED = 0.05


def informed_directions(conditioned: Conditioned) -> np.ndarray:
    """The projection of z onto them."""
    root = conditioned.standard_root
    remaining, axes = np.linalg.eigh((root @ root.mT).mean(axis=0))
    informed = axes[:, remaining < 1 - INFORMED]
    return np.asarray(informed @ informed.T)


def find_jumps(weighted: Weighted) -> np.ndarray:
    """Stein's identities fail where a likelihood jumps, which a mean of d other than 0 shows."""
    r, (means, halves) = len(weighted.distribution.random), weighted.standard_sums
    variances = np.diagonal(halves.sum(axis=1), 0, 1, 2)[:, r : 2 * r]
    squares = means[:, r : 2 * r] ** 2 * weighted.effective_sizes[:, None]
    return np.asarray((squares > SURE**2 * variances).any(axis=1))


def _coefficients(
    weighted: Weighted, conditioned: Conditioned, jumps: np.ndarray, covariance: np.ndarray
) -> np.ndarray:
    """K. The site counts as r more points, which is what keeps a thin cloud's regression sound."""
    distribution, r = weighted.distribution, len(weighted.distribution.random)
    d, g = slice(r, 2 * r), slice(2 * r, 2 * r + distribution.means.shape[1])
    guess = (r / weighted.effective_sizes**2)[:, None, None] * conditioned.precision
    spread = covariance[:, d, d] + guess
    coefficients = np.linalg.solve(
        spread, (covariance[:, g, d] + conditioned.loadings @ guess).mT
    ).mT
    if jumps.any():
        # With L' K = I the gradients cancel, and only the weights are left.
        lacking = np.eye(r) - distribution.root.mT @ coefficients[:, distribution.random]
        change = distribution.inverse_root.mT @ informed_directions(conditioned) @ lacking
        coefficients[:, distribution.random] += jumps[:, None, None] * change
    return np.asarray(coefficients)


def _for_loadings(conditioned: Conditioned, gap: np.ndarray) -> np.ndarray:
    """The least change in the site's W that changes ``W L`` by ``gap``."""
    random, root = conditioned.distribution.random, conditioned.distribution.root
    shrinkage = root.mT @ conditioned.loadings[:, random]
    weights = np.linalg.solve(shrinkage + INFORMED * np.eye(len(random)), conditioned.loadings.mT)
    overlap = symmetric(root.mT @ gap[:, random])
    return symmetric((2 * gap - weights.mT @ overlap) @ weights)


def expand(
    weighted: Weighted, conditioned: Conditioned, jumps: np.ndarray | None = None
) -> tuple[Expansion, Expansion]:
    """The expansion, and a draw of its error: half the difference between the cloud's halves.

    ``jumps`` says whose likelihoods jump, if that is not to be judged from this cloud.
    """
    distribution, random = weighted.distribution, weighted.distribution.random
    r, (means, halves) = len(random), weighted.standard_sums
    z, d, g = slice(r), slice(r, 2 * r), slice(2 * r, 2 * r + distribution.means.shape[1])
    products = halves.sum(axis=1)
    jumps = find_jumps(weighted) if jumps is None else jumps
    coefficients = _coefficients(weighted, conditioned, jumps, products)
    scores = means[:, g] - np.matvec(coefficients, means[:, d])
    loadings = coefficients @ (products[:, d, z] + np.eye(r)) - products[:, g, z]
    own = scores[:, random]
    spread_scores = outer(own, own) - conditioned.without_root(loadings[:, random])
    information = conditioned.information + _for_loadings(
        conditioned, loadings - conditioned.loadings
    )
    # A residual error's gradient is not linear in z, so the site overstates its W. Louis (1982) takes
    # the gradient's variance off H; done for all subjects at once, that leaves W positive.
    sigmas = np.arange(weighted.cloud.n_structural, scores.shape[1])
    complete, missing = (
        among(each, sigmas) for each in (conditioned.data_information, products[:, g, g])
    )
    lacking, whole = (np.tensordot(weighted.responsibilities, m, 1) for m in (missing, complete))
    lost = abs(lacking).sum(axis=1) / np.maximum(abs(whole).sum(axis=1), 1e-300)
    kept = np.sqrt(np.maximum(1 - lost, INFORMED))
    information[:, sigmas[:, None], sigmas] = complete * np.outer(kept, kept)

    # What each half adds to an estimate, beyond its share of the whole.
    shares = halves[:, 0, -1, -1] - halves[:, 1, -1, -1]
    gap = (halves[:, 0] - halves[:, 1] - shares[:, None, None] * products) * (r > 0)
    adjusted = gap[:, g] - coefficients @ gap[:, d]
    of_information = _for_loadings(conditioned, adjusted[..., :r])
    of_spread = 2 * outer(adjusted[:, random, -1], own) + conditioned.without_root(
        adjusted[:, random, :r]
    )
    return (
        Expansion(distribution, weighted.log_likelihoods, scores, information, spread_scores),
        Expansion(
            distribution, shares * (r > 0), adjusted[..., -1], of_information, symmetric(of_spread)
        ),
    )
