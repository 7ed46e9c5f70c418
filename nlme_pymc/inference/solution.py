"""What estimation leaves behind: plain arrays, from which a fit computes everything else."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from nlme_pymc.inference.importance.proposal import Proposal


class Stream(IntEnum):
    """Each use of a seed has its own stream, so that none depends on what ran before it."""

    SEARCH = 0
    POINTS = 1
    DRAWS = 2
    JITTER = 3
    RESAMPLING = 4
    SIMULATION = 5


type Seed = int | np.random.Generator | None


def whole_seed(random_seed: Seed) -> int:
    """A number to keep with a result, so that even an unseeded run can be repeated."""
    if isinstance(random_seed, int | np.integer):
        if not 0 <= random_seed < 2**63:
            raise ValueError(f"random_seed must lie between 0 and 2**63, not {random_seed}.")
        return int(random_seed)
    return int(np.random.default_rng(random_seed).integers(2**63))


def generator(seed: int, stream: Stream, *more: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream, *more])


class LocalOptimum(NamedTuple):
    """``starts`` is how many starts reached it."""

    theta: np.ndarray
    minus2ll: float
    starts: int
    note: str


@dataclass(frozen=True, eq=False)
class Solution:
    """The matrices are in the free entries of theta, in their order.

    Attributes
    ----------
    centre, covariance
        The conditional moments of each subject's random entries; in a mixture, for each class.
    block_errors
        Terms whose squares add up to the Monte Carlo variance of -2LL.
    score_noise
        The Monte Carlo covariance of the score.
    history
        theta at the start, after each SAEM iteration, and after each of the last ``rounds`` rounds
        of importance sampling.
    problem
        Why theta is not known to be the optimum; empty if it is, or if nothing was ``estimated``.
    boundary
        The numbers that ended at the edge of their range.
    proposal, seed, precision
        What the last cloud's points came from, and the factor on their usual number.
    optima
        Every distinct optimum that was found, if more than one was sought, this one first.
    curvature
        The last cloud's rough view of the observed information, to check a linearised one against.
    penalty
        What the priors add to -2LL.
    uncertainty
        The estimates' covariance by importance sampling, and which of them are unidentified, if a
        file gave those. Otherwise a fit computes them when asked.
    """

    theta: np.ndarray
    centre: np.ndarray
    covariance: np.ndarray
    proposal: Proposal
    log_likelihoods: np.ndarray
    block_errors: np.ndarray
    score_noise: np.ndarray
    history: np.ndarray
    rounds: int
    estimated: bool
    problem: str
    failed_solves: int
    seed: int
    precision: float
    boundary: tuple[str, ...] = ()
    optima: tuple[LocalOptimum, ...] = ()
    uncertainty: tuple[np.ndarray, np.ndarray] | None = None
    penalty: float = 0.0
    curvature: np.ndarray | None = None
    class_probabilities: np.ndarray | None = None

    @property
    def minus2ll(self) -> float:
        """With the penalty."""
        return self.penalty - 2 * float(self.log_likelihoods.sum())
