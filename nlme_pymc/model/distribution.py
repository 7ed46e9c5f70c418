"""The distribution of the subjects' vectors ``x``, at one value of theta."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Mixing(NamedTuple):
    """For each level of a latent class: its share, and what it adds to ``x``."""

    shares: np.ndarray
    shifts: np.ndarray


def rows_of(subjects: np.ndarray, n_classes: int) -> np.ndarray:
    """In a mixture's likelihood, each subject has a row for every class."""
    return (subjects[:, None] * n_classes + np.arange(n_classes)).ravel()


@dataclass(frozen=True, eq=False)
class PopulationDistribution:
    """``means`` has all of each subject's ``x``, of which the entries ``random`` are normal with
    ``covariance``: one matrix, or one for each subject. ``segments`` is the solver's table.

    The matrices derived from the covariance always have a first axis, of length 1 if it is shared.

    Where a mixture is estimated, the rows are subjects in each class, whose ``log_shares`` weigh them.
    Where it is simulated, the means are those of level 1, and ``mixing`` has the others.
    ``penalty`` is what the priors add to -2LL.
    """

    means: np.ndarray
    covariance: np.ndarray
    segments: np.ndarray
    random: np.ndarray
    log_shares: np.ndarray = field(default_factory=lambda: np.zeros(1))
    mixing: Mixing | None = None
    penalty: float = 0.0

    @property
    def n_classes(self) -> int:
        return len(self.log_shares)

    def by_subject(self, values: np.ndarray) -> np.ndarray:
        """The sum over each subject's rows."""
        if self.n_classes == 1:
            return values
        return np.asarray(values.reshape(-1, self.n_classes, *values.shape[1:]).sum(axis=1))

    def marginal(self, log_likelihoods: np.ndarray) -> np.ndarray:
        """Each subject's log-likelihood, from those of its rows."""
        if self.n_classes == 1:
            return log_likelihoods
        joint = log_likelihoods.reshape(-1, self.n_classes) + self.log_shares
        return np.asarray(np.logaddexp.reduce(joint, axis=1))

    def responsibilities(self, log_likelihoods: np.ndarray) -> np.ndarray:
        """Each row's probability, given its subject's data."""
        if self.n_classes == 1:
            return np.ones(len(log_likelihoods))
        joint = log_likelihoods.reshape(-1, self.n_classes) + self.log_shares
        return np.asarray(np.exp(joint - self.marginal(log_likelihoods)[:, None]).ravel())

    def objective(self, log_likelihoods: np.ndarray) -> float:
        """-2LL and the penalty. Infinite if any subject has no likelihood."""
        total = self.penalty - 2 * float(self.marginal(log_likelihoods).sum())
        return total if np.isfinite(total) else np.inf

    @cached_property
    def root(self) -> np.ndarray:
        """L in ``x = mean + L z``, where z is standard normal."""
        root = np.linalg.cholesky(self.covariance)
        return root if root.ndim == 3 else root[None]

    @cached_property
    def inverse_root(self) -> np.ndarray:
        return np.linalg.inv(self.root)

    @cached_property
    def precision(self) -> np.ndarray:
        return np.ascontiguousarray(self.inverse_root.mT @ self.inverse_root)

    @cached_property
    def centres(self) -> np.ndarray:
        """The means of the random entries."""
        return np.ascontiguousarray(self.means[:, self.random])

    def complete(self, positions: np.ndarray) -> np.ndarray:
        """Whole vectors ``x``, from random entries that have the subject on their first axis."""
        x = np.empty((*positions.shape[:-1], self.means.shape[1]))
        x[:] = self.means[(slice(None), *[None] * (positions.ndim - 2))]
        x[..., self.random] = positions
        return x

    def standardised(self, positions: np.ndarray) -> np.ndarray:
        """z, for random entries by subject and draw."""
        return np.asarray((positions - self.centres[:, None]) @ self.inverse_root.mT)

    def take(self, subjects: np.ndarray | slice) -> "PopulationDistribution":
        covariance = self.covariance[subjects] if self.covariance.ndim == 3 else self.covariance
        return replace(self, means=self.means[subjects], covariance=covariance)
