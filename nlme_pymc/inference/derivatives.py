"""The chain rule from subjects' expansions to the score and the information in theta."""

from functools import cached_property

import numpy as np

from nlme_pymc.inference.gaussian import Expansion, among, outer, summed_form, symmetric
from nlme_pymc.model.population import Population


class Derivatives:
    """How the means and Omega move with the free entries of theta, at ``theta``."""

    def __init__(self, population: Population, theta: np.ndarray) -> None:
        self.population, self.theta = population, theta
        covariance, self.places = population.covariance, np.flatnonzero(population.free)
        self._means = np.searchsorted(self.places, population.mean_places)
        self._spreads = self._shapes = np.searchsorted(self.places, population.spread_places)
        self._of_means = population.design(theta)
        self._of_omega = covariance.slopes(theta, population.spread_places)[None]
        if (through_means := population.covariance_design(theta)) is not None:
            positions, own = through_means
            shared = np.broadcast_to(self._of_omega, (len(own), *self._of_omega.shape[1:]))
            self._shapes = np.concatenate([self._means[positions], self._spreads])
            self._of_omega = np.concatenate([own, shared], axis=1)

    @cached_property
    def _of_pairs(self) -> np.ndarray:
        """Omega's derivatives by pair and place, with the diagonal halved: it counts only once."""
        rows, columns = self.population.covariance.pairs.T
        return np.asarray((self._of_omega[..., rows, columns] / (1 + (rows == columns))).mT)

    @cached_property
    def _prior(self) -> tuple[np.ndarray, np.ndarray]:
        score, information = self.population.penalty.derivatives(self.theta)
        return score[self.places], among(information, self.places)

    @cached_property
    def _of_shares(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The free shares' positions, and each class's gradient and information in them."""
        shares = self.population.shares
        assert shares is not None
        positions = np.searchsorted(self.places, shares.places[shares.free])
        return positions, *shares.derivatives(self.theta)

    def _chained(self, scores: np.ndarray, spread_scores: np.ndarray) -> np.ndarray:
        rows, columns = self.population.covariance.pairs.T
        result = np.zeros((len(scores), len(self.places)))
        result[:, self._means] = np.vecmat(scores, self._of_means)
        result[:, self._shapes] += np.vecmat(spread_scores[:, rows, columns], self._of_pairs)
        return result

    def _class_scores(self, expansion: Expansion) -> tuple[np.ndarray, np.ndarray]:
        """In a mixture: each subject's score, and by row, the gap of the class's score from that."""
        scores, count = (
            self._chained(expansion.scores, expansion.spread_scores),
            self.population.n_classes,
        )
        positions, gradients, _ = self._of_shares
        scores[:, positions] = np.tile(gradients, (len(scores) // count, 1))
        means = expansion.distribution.by_subject(expansion.responsibilities[:, None] * scores)
        return means, scores - np.repeat(means, count, axis=0)

    def subject_scores(self, expansion: Expansion) -> np.ndarray:
        if self.population.n_classes > 1:
            return self._class_scores(expansion)[0]
        return self._chained(expansion.scores, expansion.spread_scores)

    def score_errors(self, expansion: Expansion, errors: Expansion) -> np.ndarray:
        """By subject. In a mixture, errors in the log-likelihoods also shift the classes' weights."""
        own = self._chained(errors.scores, errors.spread_scores)
        if self.population.n_classes > 1:
            own += errors.log_likelihoods[:, None] * self._class_scores(expansion)[1]
        return expansion.distribution.by_subject(expansion.responsibilities[:, None] * own)

    def score(self, expansion: Expansion) -> np.ndarray:
        """With the priors'."""
        return np.asarray(self.subject_scores(expansion).sum(axis=0) + self._prior[0])

    def expected_information(self, information: np.ndarray) -> np.ndarray:
        """Fisher's, if each subject's W is ``information``."""
        own = among(information, self.population.random)
        return self._with_means(information, self._traces(own, own))

    def data_information(self, expansion: Expansion) -> np.ndarray:
        """Fisher's, less what is lost by not knowing a mixture's classes."""
        if self.population.n_classes == 1:
            return self.expected_information(expansion.information)
        own = among(expansion.information, self.population.random)
        traces = self._traces(expansion.weighed(own), own)
        total = self._with_means(expansion.weighed(expansion.information), traces)
        scale = np.sqrt(np.where(np.diagonal(total) > 0, np.diagonal(total), 1.0))
        # Away from a maximum, more can be lost than there was.
        sizes, axes = np.linalg.eigh((total + self._of_classes(expansion)) / np.outer(scale, scale))
        return np.asarray(axes * abs(sizes) @ axes.T * np.outer(scale, scale))

    def scoring_information(self, expansion: Expansion) -> np.ndarray:
        """The data's, which vanishes with a variance; the curvature that holds a variance at 0; and
        the priors'."""
        sizes, axes = np.linalg.eigh(-expansion.weighed(expansion.spread_scores).sum(axis=0))
        inward = self._through_factor(axes * np.maximum(sizes, 0) @ axes.T)
        return np.asarray(self.data_information(expansion) + inward + self._prior[1])

    def observed_information(self, expansion: Expansion) -> np.ndarray:
        """The negative Hessian of ``expansion.moved``."""
        random, weighed = self.population.random, expansion.weighed
        information = weighed(expansion.information)
        own, scores = among(expansion.information, random), expansion.scores[:, random]
        total = self._with_means(
            information, self._traces(weighed(2 * outer(scores, scores) - own), own)
        )
        pulls = np.matvec(self._of_omega, scores[:, None]).mT
        cross = summed_form(self._of_means, information.take(random, axis=2), pulls)
        total[np.ix_(self._means, self._shapes)] += cross
        total[np.ix_(self._shapes, self._means)] += cross.T
        total += self.excess_information(expansion) + self._prior[1]
        if self.population.n_classes > 1:
            total += self._of_classes(expansion)
        return np.asarray(
            total - self._through_factor(weighed(expansion.spread_scores).sum(axis=0))
        )

    def mean_informations(self, expansion: Expansion, information: np.ndarray) -> np.ndarray:
        """By subject, what W adds to the information in the means' numbers."""
        design, total = self._of_means, np.zeros((len(information), *[len(self.places)] * 2))
        total[:, self._means[:, None], self._means] = (
            design.mT @ expansion.weighed(information) @ design
        )
        return expansion.distribution.by_subject(total)

    def excess_information(self, expansion: Expansion) -> np.ndarray:
        """The curvature that `Expansion.moved` gives the excess."""
        scores = self._chained(0 * expansion.scores, expansion.excess)
        return np.asarray(scores.T * expansion.responsibilities @ scores)

    def _of_classes(self, expansion: Expansion) -> np.ndarray:
        """The shares' information, less the variance of the score over the classes (Louis 1982)."""
        (positions, _, informations), weights = self._of_shares, expansion.responsibilities
        gaps, counts = (
            self._class_scores(expansion)[1],
            weights.reshape(-1, len(informations)).sum(0),
        )
        total = -gaps.T * weights @ gaps
        total[np.ix_(positions, positions)] += np.tensordot(counts, informations, 1)
        return np.asarray(total)

    def units(self, entry_units: np.ndarray) -> np.ndarray:
        """The change in each free number that moves a typical subject's ``x`` by these units."""
        population, units = self.population, np.ones(len(self.places))
        moves = (self._of_means**2).mean(axis=0).T @ entry_units**-2
        units[self._means] = np.maximum(moves, 1e-300) ** -0.5
        covariance = population.covariance
        rows = covariance.rows[np.searchsorted(covariance.places, population.spread_places)]
        units[self._spreads] = np.where(rows < 0, 1.0, entry_units[population.random][rows])
        return units

    def _with_means(self, information: np.ndarray, of_shapes: np.ndarray) -> np.ndarray:
        total = np.zeros((len(self.places),) * 2)
        total[self._means[:, None], self._means] = summed_form(
            self._of_means, information, self._of_means
        )
        total[self._shapes[:, None], self._shapes] += of_shapes
        return total

    def _traces(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The sum over subjects of ``trace(dOmega left dOmega right) / 2``, for each two places."""
        n_places, size = self._of_omega.shape[1:3]
        if len(self._of_omega) > 1 or n_places <= size:
            first, second = (matrices[:, None] @ self._of_omega for matrices in (left, right))
            return symmetric(np.tensordot(first, second, ([0, 2, 3], [0, 3, 2]))) / 2
        # A large block has so many places that it pays to sum over the subjects first.
        products = np.tensordot(left, right, (0, 0)).transpose(0, 3, 1, 2).reshape(size**2, size**2)
        slopes = self._of_omega.reshape(n_places, size**2)
        return symmetric(slopes @ products @ slopes.T) / 2

    def _through_factor(self, weights: np.ndarray) -> np.ndarray:
        population, total = self.population, np.zeros((len(self.places),) * 2)
        own = population.covariance.curvature(self.theta, weights, population.spread_places)
        total[self._spreads[:, None], self._spreads] = own
        return total
