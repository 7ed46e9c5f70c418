"""The algebra of normal approximations to each subject's likelihood.

With ``m`` the mean of ``x``, a subject's marginal log-likelihood has a *score* ``u`` and an
*information* ``W`` in m. Since a normal density obeys the heat equation, its derivative in Omega is
``(u u' - W) / 2``, whatever the model. So u and W say all that a population needs from a subject.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nlme_pymc.model.distribution import PopulationDistribution, rows_of


def outer(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.asarray(left[..., :, None] * right[..., None, :])


def symmetric(matrices: np.ndarray) -> np.ndarray:
    return np.asarray(0.5 * (matrices + matrices.mT))


def among(matrices: np.ndarray, entries: np.ndarray) -> np.ndarray:
    return matrices.take(entries, axis=-1).take(entries, axis=-2)


def cholesky(matrices: np.ndarray) -> np.ndarray:
    """The ridge absorbs rounding where one direction is known far better than the others."""
    return np.linalg.cholesky(matrices * (1 + 1e-10 * np.eye(matrices.shape[-1])))


def summed_form(left: np.ndarray, matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The sum over subjects of ``left.T @ matrix @ right``."""
    rows = len(left) * left.shape[1]
    product = (matrices @ right).reshape(rows, right.shape[2])
    return np.asarray(left.reshape(rows, left.shape[2]).T @ product)


class Conditioned:
    """What becomes of ``distribution`` given data whose ``information`` about x is H.

    ``standard_root`` is a root of the conditional covariance of z, and ``root`` of that of the random
    entries. Both are triangular, so where the data dominate, the latter does not turn with Omega.
    """

    def __init__(self, information: np.ndarray, distribution: PopulationDistribution) -> None:
        self.data_information, self.distribution = information, distribution
        random, root = distribution.random, distribution.root
        self._projected = information.take(random, axis=2) @ root
        self.precision = np.eye(len(random)) + root.mT @ self._projected.take(random, axis=1)
        reversed_root = np.linalg.inv(cholesky(self.precision[:, ::-1, ::-1]))
        self.standard_root = np.ascontiguousarray(reversed_root[:, ::-1, ::-1].mT)
        self.root = root @ self.standard_root

    @cached_property
    def covariance(self) -> np.ndarray:
        return np.asarray(self.root @ self.root.mT)

    @cached_property
    def loadings(self) -> np.ndarray:
        """``W L``."""
        return np.asarray(self._projected @ self.standard_root @ self.standard_root.mT)

    @cached_property
    def information(self) -> np.ndarray:
        """W. Its random rows come without a subtraction, which precise data would ruin."""
        random = self.distribution.random
        information = self.data_information - self.loadings @ self._projected.mT
        columns = self.loadings @ self.distribution.inverse_root
        information[:, :, random], information[:, random] = columns, columns.mT
        return np.asarray(information)

    @cached_property
    def _preferences(self) -> tuple[np.ndarray, np.ndarray]:
        precisions, axes = np.linalg.eigh(self.precision)
        noise = np.maximum(precisions * (precisions - 1), 1e-300)
        return noise[:, None] / (noise[:, None] + noise[..., None]), axes

    def without_root(self, products: np.ndarray) -> np.ndarray:
        """The symmetric S, from an estimate of ``S L`` by gradients times z.

        Each entry is then estimated twice. Where Omega is nearly singular one of the two has been
        divided by nearly 0, so they are weighted by their precisions.
        """
        (weights, axes), distribution = self._preferences, self.distribution
        turned = weights * (axes.mT @ distribution.root.mT @ products @ axes)
        back = distribution.inverse_root.mT @ axes
        return np.asarray(back @ (turned + turned.mT) @ back.mT)


class Site(NamedTuple):
    """A quadratic in place of ``log p(y | x)``: its ``slope`` at ``anchor``, and H. The word is
    expectation propagation's."""

    anchor: np.ndarray
    slope: np.ndarray
    information: np.ndarray

    @classmethod
    def matching(
        cls, distribution: PopulationDistribution, scores: np.ndarray, information: np.ndarray
    ) -> "Site":
        """The site that has these scores under ``distribution``. Its anchor is the conditional mean."""
        shift = np.matvec(distribution.covariance, scores.take(distribution.random, axis=1))
        return cls(distribution.complete(distribution.centres + shift), scores, information)

    def posterior(self, conditioned: Conditioned) -> tuple[np.ndarray, np.ndarray]:
        """The conditional means of the random entries, and the scores."""
        distribution, random = conditioned.distribution, conditioned.distribution.random
        slope = self.slope - np.matvec(self.information, distribution.means - self.anchor)
        pull = np.vecmat(slope.take(random, axis=1), distribution.root)
        z = np.matvec(conditioned.standard_root, np.vecmat(pull, conditioned.standard_root))
        scores = slope - np.matvec(conditioned.loadings, pull)
        scores[:, random] = np.vecmat(z, distribution.inverse_root)
        return distribution.centres + np.matvec(distribution.root, z), scores

    def expansion(self, conditioned: Conditioned) -> "Expansion":
        """Exactly, if the site were the likelihood. Log-likelihoods are from that at the anchor."""
        distribution, (centre, scores) = conditioned.distribution, self.posterior(conditioned)
        gap, z = (
            distribution.complete(centre) - self.anchor,
            distribution.standardised(centre[:, None])[:, 0],
        )
        heights = (
            np.vecdot(gap, self.slope - np.matvec(self.information, gap) / 2) - np.vecdot(z, z) / 2
        )
        heights += np.log(np.diagonal(conditioned.standard_root, 0, 1, 2)).sum(axis=1)
        own, information = scores[:, distribution.random], conditioned.information
        return Expansion(
            distribution,
            heights,
            scores,
            information,
            outer(own, own) - among(information, distribution.random),
        )


class Transport(NamedTuple):
    """The affine map that takes a site's conditional distributions to those under another
    population. Draws that follow it stay about as good as they were."""

    origin: np.ndarray
    matrix: np.ndarray
    target: np.ndarray

    @classmethod
    def between(cls, site: Site, old: Conditioned, new: Conditioned) -> "Transport":
        origin = site.anchor.take(old.distribution.random, axis=1)
        return cls(origin, new.root @ np.linalg.inv(old.root), site.posterior(new)[0])

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        """For random entries by subject and draw."""
        return np.asarray(
            self.target[:, None] + (positions - self.origin[:, None]) @ self.matrix.mT
        )


@dataclass(frozen=True, eq=False)
class Expansion:
    """Each subject's log-likelihood, u and W under one distribution.

    ``spread_scores`` is twice the derivative in Omega. It stands apart from ``u u' - W`` because it
    must be unbiased, while W, which only shapes the steps, may be an approximation.
    """

    distribution: PopulationDistribution
    log_likelihoods: np.ndarray
    scores: np.ndarray
    information: np.ndarray
    spread_scores: np.ndarray

    @cached_property
    def minus2ll(self) -> float:
        """With the priors' penalty."""
        return self.distribution.objective(self.log_likelihoods)

    @cached_property
    def responsibilities(self) -> np.ndarray:
        return self.distribution.responsibilities(self.log_likelihoods)

    def weighed(self, matrices: np.ndarray) -> np.ndarray:
        """Each row's matrix, times the row's probability in a mixture."""
        if self.distribution.n_classes == 1:
            return matrices
        return np.asarray(self.responsibilities[:, None, None] * matrices)

    @cached_property
    def excess(self) -> np.ndarray:
        """The part of ``spread_scores`` that a normal likelihood would not have."""
        random = self.distribution.random
        scores = self.scores.take(random, axis=1)
        return np.asarray(
            self.spread_scores - outer(scores, scores) + among(self.information, random)
        )

    @property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The conditional means and covariances of the random entries."""
        random, omega = self.distribution.random, self.distribution.covariance
        centre = self.distribution.centres + np.matvec(omega, self.scores.take(random, axis=1))
        return centre, omega - omega @ among(self.information, random) @ omega

    def log_concave(self) -> "Expansion":
        """With W held between 0 and the prior's precision, as a normal likelihood's is. Beyond those,
        `moved` has poles. The scores stay as they are."""
        distribution, random = self.distribution, self.distribution.random
        information, root = self.information.copy(), distribution.root
        shrinkage, axes = np.linalg.eigh(root.mT @ among(information, random) @ root)
        axes = distribution.inverse_root.mT @ axes
        excess = shrinkage - np.clip(shrinkage, 0, 1)
        information[:, random[:, None], random] -= axes * excess[:, None] @ axes.mT
        return replace(self, information=information)

    def moved(self, new: PopulationDistribution) -> "Expansion":
        """The same under another distribution: exact for a linear model, and to first order for any.

        A change of Omega convolves the likelihood with a normal, whose variance may be negative.
        """
        random, information = new.random, self.information
        shift, growth = (
            new.means - self.distribution.means,
            new.covariance - self.distribution.covariance,
        )
        pulled = self.scores - np.matvec(information, shift)
        columns = information.take(random, axis=2)
        widening = np.eye(len(random)) + growth @ columns.take(random, axis=1)
        sign, log_determinant = np.linalg.slogdet(widening)
        if not (sign > 0).all():
            return replace(self, distribution=new, log_likelihoods=np.full(len(sign), -np.inf))
        effective = np.linalg.solve(widening, np.broadcast_to(growth, widening.shape))
        step = np.matvec(effective, pulled.take(random, axis=1))
        change = np.vecdot(self.scores + pulled, shift) + np.vecdot(
            pulled.take(random, axis=1), step
        )
        # The excess multiplies the likelihood by 1 + t, as a minor mode would.
        t = (self.excess * growth).sum(axis=(1, 2)) / 2
        gain, loss = np.maximum(t, 0), np.minimum(t, 0)
        change += 2 * np.log1p(gain) + 2 * loss - loss**2 - log_determinant
        scores = pulled - np.matvec(columns, step)
        information = information - columns @ effective @ columns.mT
        own = scores.take(random, axis=1)
        spread_scores = (
            outer(own, own)
            - among(information, random)
            + self.excess * (1 / (1 + gain) - loss)[:, None, None]
        )
        return Expansion(new, self.log_likelihoods + change / 2, scores, information, spread_scores)

    def take(self, subjects: np.ndarray) -> "Expansion":
        arrays = (self.log_likelihoods, self.scores, self.information, self.spread_scores)
        rows = rows_of(subjects, self.distribution.n_classes)
        return Expansion(self.distribution.take(rows), *(array[rows] for array in arrays))
