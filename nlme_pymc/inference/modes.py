"""The peaks of subjects' conditional densities."""

from typing import NamedTuple

import numpy as np

from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.engine.kernels import bfgs
from nlme_pymc.inference.gaussian import among, symmetric
from nlme_pymc.inference.importance.proposal import MAX_COMPONENTS, NEW_SHARE, Proposal
from nlme_pymc.inference.surrogate import SURE
from nlme_pymc.inference.symmetry import Symmetry
from nlme_pymc.model.distribution import PopulationDistribution

# BFGS starts from this share of a covariance, so that its first steps stay on the nearest hill.
CAUTION = 0.1
# A climb's tolerance in log density and its budget: to find a peak, and to report it.
_ROUGHLY, _EXACTLY = (1e-2, 80), (1e-11, 400)
# So many subjects are searched first. The rest follow only if these show another mode.
_SCOUTED_FIRST = 48
# A peak counts if it is at least this high beside the main one.
_LEAST_ODDS = 2e-3


class Peaks(NamedTuple):
    """``heights`` are log densities, and ``covariances`` BFGS's inverse curvatures."""

    positions: np.ndarray
    heights: np.ndarray
    covariances: np.ndarray


def climb(
    compiled: CompiledModel, distribution: PopulationDistribution, owner: np.ndarray,
    starts: np.ndarray, covariances: np.ndarray, effort: tuple[float, int] = _ROUGHLY,
) -> Peaks:  # fmt: skip
    """From each row of ``starts``, for the subject on that row of ``owner``."""
    peaks = Peaks(starts.copy(), np.empty(len(owner)), covariances.copy())
    compiled.threads.run(
        bfgs.climb, len(owner), compiled.plan, distribution.segments, distribution.random,
        distribution.means, distribution.precision, np.ascontiguousarray(owner), *effort, *peaks,
    )  # fmt: skip
    return peaks


def conditional_modes(
    compiled: CompiledModel, distribution: PopulationDistribution, proposal: Proposal,
    known: np.ndarray | None = None,
) -> np.ndarray:  # fmt: skip
    """Each subject's highest peak.

    The climbs start from its proposal's centres, and from either side along each axis: a lag leaves
    a peak on each side of a sampling time, too close together for components of their own.
    The ``known`` modes of a close relative can stand in for that search.
    """
    if not len(distribution.random):
        return proposal.centre
    centre, covariance = proposal.main
    sides = covariance / np.sqrt(np.diagonal(covariance, 0, 1, 2) / 2)[..., None]
    extra = centre[:, None] + np.hstack([sides, -sides]) if known is None else known[:, None]
    starts = np.hstack([proposal.centres, extra])
    used = np.pad(proposal.shares > 0, ((0, 0), (0, extra.shape[1])), constant_values=True)
    owner, place = np.nonzero(used)
    component = np.where(place < proposal.shares.shape[1], place, proposal.shares.argmax(1)[owner])
    initial, effort = (
        CAUTION * proposal.covariances[owner, component],
        (_ROUGHLY[0] ** 2, _ROUGHLY[1]),
    )
    peaks = climb(compiled, distribution, owner, starts[used], initial, effort)
    best = np.lexsort((peaks.heights, owner))[np.cumsum(used.sum(axis=1)) - 1]
    return climb(
        compiled, distribution, owner[best], peaks.positions[best], covariance, _EXACTLY
    ).positions


def _cover(
    compiled: CompiledModel, distribution: PopulationDistribution, proposal: Proposal,
    subjects: np.ndarray, starts: np.ndarray, covariance: np.ndarray,
) -> tuple[Proposal, np.ndarray]:  # fmt: skip
    """Climb from each subject's ``starts``, and add a component for each peak that none covers yet.
    Also the subjects that had one."""
    size, found = starts.shape[2], np.zeros(len(subjects), bool)
    starts = np.hstack([proposal.take(subjects).main[0][:, None], starts])
    owner, initial = (np.repeat(each, starts.shape[1], axis=0) for each in (subjects, covariance))
    peaks = climb(compiled, distribution, owner, starts.reshape(-1, size), initial)
    positions, heights, spreads = (a.reshape(len(subjects), -1, *a.shape[1:]) for a in peaks)
    spreads = symmetric(spreads) + CAUTION * covariance[:, None]
    for k in range(1, starts.shape[1]):
        covered = proposal.take(subjects)
        gaps = positions[:, k, None] - covered.centres
        distances = np.vecdot(gaps, np.linalg.solve(covered.covariances, gaps[..., None])[..., 0])
        # Beyond chance, for a chi-square.
        far = np.where(covered.shares > 0, distances, np.inf).min(axis=1) > size + SURE * np.sqrt(
            2 * size
        )
        with np.errstate(invalid="ignore"):
            odds = np.exp(np.minimum(heights[:, k] - heights[:, 0], 0.0))
        new = far & (odds > _LEAST_ODDS) & (np.linalg.eigvalsh(spreads[:, k])[:, 0] > 0)
        if new.any():
            shares, found = np.maximum(odds[new] / 2, NEW_SHARE), found | new
            proposal = proposal.with_components(
                subjects[new], positions[new, k], spreads[new, k], shares
            )
    return proposal, subjects[found]


def _with_twins(
    compiled: CompiledModel, distribution: PopulationDistribution, proposal: Proposal, symmetry: Symmetry
) -> Proposal:  # fmt: skip
    """A twin fits the data equally well, so the prior says whose are worth a climb."""
    (centre, covariance), random = proposal.main, distribution.random
    if (np.delete(symmetry.matrix - np.eye(len(symmetry.matrix)), random, axis=0)).any():
        return proposal
    twin = (distribution.complete(centre) @ symmetry.matrix.T)[:, random]
    own, other = (distribution.standardised(np.stack([centre, twin], axis=1)) ** 2).sum(axis=2).T
    # A climb from the twin gains at least as much again.
    subjects = np.flatnonzero((own - other) / 2 > 3 * np.log(_LEAST_ODDS))
    if not len(subjects):
        return proposal
    matrix = among(symmetry.matrix, random)
    spread = matrix @ covariance[subjects] @ matrix.T + CAUTION**2 * covariance[subjects]
    return _cover(compiled, distribution, proposal, subjects, twin[subjects, None], spread)[0]


def with_missed_modes(
    compiled: CompiledModel, distribution: PopulationDistribution, proposal: Proposal,
    symmetries: list[Symmetry], rng: np.random.Generator,
) -> Proposal:  # fmt: skip
    """``proposal`` itself if no mode was missed. Climbs start from the twins of the main modes, and
    from opposite pairs of prior draws for as long as those find a subject something new."""
    if not len(distribution.random):
        return proposal

    def scout(proposal: Proposal, subjects: np.ndarray) -> tuple[Proposal, np.ndarray]:
        own = distribution.take(subjects)
        offsets = rng.standard_normal((len(subjects), 2, len(own.random))) @ own.root.mT
        starts = own.centres[:, None] + np.hstack([offsets, -offsets])
        return _cover(
            compiled, distribution, proposal, subjects, starts, proposal.take(subjects).main[1]
        )

    first, rest = np.split(rng.permutation(len(distribution.means)), [_SCOUTED_FIRST])
    proposal, subjects = scout(proposal, first)
    if len(subjects) or len(rest) <= _SCOUTED_FIRST:
        subjects = np.append(subjects, rest)
    for _ in range(MAX_COMPONENTS):
        if len(subjects):
            proposal, subjects = scout(proposal, subjects)
    for symmetry in symmetries:
        proposal = _with_twins(compiled, distribution, proposal, symmetry)
    return proposal
