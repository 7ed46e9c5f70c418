"""Find the hill of a mixture.

SAEM fits the model without its classes, which leaves a normal site for every subject. On those sites
a mixture is a mixture of normals, so many ways to split the subjects are climbed with no solving.
"""

from collections.abc import Callable, Iterator
from itertools import islice, permutations, product

import numpy as np

from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.inference import saem
from nlme_pymc.inference.derivatives import Derivatives
from nlme_pymc.inference.gaussian import Conditioned, Expansion, Site, summed_form
from nlme_pymc.inference.importance.objective import ImportanceSampler
from nlme_pymc.inference.importance.proposal import Proposal
from nlme_pymc.inference.surrogate import (
    RELATIVES_RADIUS,
    Optimum,
    maximise_surrogate,
    scales_at,
)
from nlme_pymc.model.latent import Latent
from nlme_pymc.model.mixture import Mixture

# A split that gains less than this in -2LL over an earlier one is that one under other labels.
_DISTINCT = 0.5
# A budget: every labelling of up to four levels.
_MOST_LABELLINGS = 24


def _splits(deviations: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Each subject's class, by its rank in each entry that the classes move, and in all of them
    together. Level 1 is the largest part; the others are the ends, or lie either side of it."""
    scaled = (deviations - deviations.mean(axis=0)) / np.maximum(deviations.std(axis=0), 1e-300)
    together = np.linalg.svd(scaled, full_matrices=False)[0][:, :1]
    for values in np.hstack([together, scaled]).T if scaled.shape[1] > 1 else scaled.T:
        ranks = (np.argsort(np.argsort(values)) + 0.5) / len(values)
        for place in range(count):
            levels = np.insert(np.arange(1, count), place, 0)
            sizes = np.where(levels == 0, 2.0 * count, 1.0)
            yield levels[np.searchsorted(np.cumsum(sizes) / sizes.sum(), ranks)]
        yield (ranks * count).astype(int)


def _fitted_to(
    mixture: Mixture, theta: np.ndarray, origin: Expansion, weights: np.ndarray, moving: np.ndarray
) -> np.ndarray:
    """The ``moving`` means' numbers, by least squares with these weights on the rows."""
    design, theta = mixture.design(theta)[..., moving], theta.copy()
    information = summed_form(design, weights[:, None, None] * origin.information, design)
    score, scale = weights @ np.vecmat(origin.scores, design), np.sqrt(abs(information.diagonal()))
    scale[scale == 0] = 1.0
    step = np.linalg.lstsq(information / np.outer(scale, scale), score / scale, rcond=1e-6)[0]
    theta[mixture.mean_places[moving]] += step / scale
    return theta


def _expanded(mixture: Mixture, site: Site, theta: np.ndarray) -> Expansion:
    return site.expansion(Conditioned(site.information, mixture.distribution(theta)))


def _starts(mixture: Mixture, site: Site, given: np.ndarray) -> Iterator[np.ndarray]:
    """First the classes that were ``given``, if they differ; and then the splits."""
    assert mixture.shares is not None
    effects = [effect for effect in mixture.effects if isinstance(effect.term, Latent)]
    places, entries = np.concatenate([e.places for e in effects]), [e.parameter for e in effects]
    typical = [mixture.typical[k] for k in entries if k in mixture.typical]
    count, levels = mixture.n_classes, np.arange(mixture.n_classes)
    if given[places].any():
        weights = np.tile(mixture.shares.of_levels(given), mixture.study.n_subjects)
        origin = _expanded(mixture, site, given)
        yield _fitted_to(mixture, given, origin, weights, np.isin(mixture.mean_places, typical))
    theta = given.copy()
    theta[places] *= ~mixture.free[places]
    origin, moving = (
        _expanded(mixture, site, theta),
        np.isin(mixture.mean_places, [*typical, *places]),
    )
    deviations = origin.scores[::count, entries]
    deviations /= np.sqrt(np.maximum(origin.information[::count, entries, entries], 1e-300))
    # A prior or a fixed number tells the levels apart, so then each labelling is another start.
    special = [*places, *typical, *mixture.shares.places]
    is_labelled = not mixture.free[special].all() or any(
        each.place in special for each in mixture.penalty.priors
    )
    orders = list(islice(permutations(levels), _MOST_LABELLINGS if is_labelled else 1))
    for classes, order in product(_splits(deviations, count), orders):
        members = classes[:, None] == order
        start, sizes = (
            _fitted_to(mixture, theta, origin, members.ravel(), moving),
            members.sum(0) + 1,
        )
        free = mixture.shares.free
        start[mixture.shares.places[free]] = np.log(sizes[1:] / sizes[0])[free]
        yield start


def _climbed(mixture: Mixture, site: Site, theta: np.ndarray) -> Optimum:
    origin = _expanded(mixture, site, theta)
    scales = scales_at(Derivatives(mixture, theta), origin.distribution, origin.information)
    optimum = maximise_surrogate(mixture, theta, origin, scales.units, RELATIVES_RADIUS)
    return optimum._replace(theta=scales.bounded(mixture, optimum.theta))


def _largest_first(mixture: Mixture, site: Site, best: Optimum) -> Optimum:
    """The same classes in the order of their shares, if the labels are free to change."""
    assert mixture.shares is not None
    shares, theta = mixture.shares.of_levels(best.theta), best.theta.copy()
    order = np.argsort(-shares, kind="stable")
    for effect in (effect for effect in mixture.effects if isinstance(effect.term, Latent)):
        shifts = np.insert(best.theta[effect.places], 0, 0.0)[order]
        theta[effect.places] = shifts[1:] - shifts[0]
        if effect.parameter in mixture.typical:
            theta[mixture.typical[effect.parameter]] += shifts[0]
    theta[mixture.shares.places] = np.log(shares[order[1:]] / shares[order[0]])
    is_allowed = (theta == best.theta)[~mixture.free].all() and mixture.valid_distribution(theta)
    expansion = _expanded(mixture, site, theta) if is_allowed else best.expansion
    is_same = is_allowed and expansion.minus2ll < best.expansion.minus2ll + _DISTINCT
    return best._replace(theta=theta, expansion=expansion) if is_same else best


def explore_classes(
    mixture: Mixture, compiled: CompiledModel, theta: np.ndarray | None, rng: np.random.Generator,
    max_iterations: int, goes_on: Callable[[str], bool],
) -> saem.Exploration:  # fmt: skip
    """As `saem.explore`. The history has the classes' numbers at their starting values until its end."""
    plain, start = mixture.without_classes(), mixture.start if theta is None else theta
    places, own = mixture.places(plain.names), CompiledModel(plain, compiled.threads.cores)
    first = None if theta is None else theta[places]
    found = saem.explore(plain, own, first, rng, max_iterations, goes_on)
    history = np.tile(start, (len(found.history) + 1, 1))
    near = ImportanceSampler(plain, own, rng, rng).begin(found.history[-1], found.proposal)
    history[:, places] = [*found.history, near.theta]

    site = Site(*(np.repeat(part, mixture.n_classes, axis=0) for part in near.state.site))
    best, *others = (
        _climbed(mixture, site, mixture.within_priors(each))
        for each in _starts(mixture, site, history[-1])
    )
    for optimum in others:
        if optimum.expansion.minus2ll < best.expansion.minus2ll - _DISTINCT:
            best = optimum
    if not any(start[e.places].any() for e in mixture.effects if isinstance(e.term, Latent)):
        # The shares have to be final, and the radius may have held the first climb back.
        best = _largest_first(mixture, site, _climbed(mixture, site, best.theta))
    history[-1], conditioned = (
        best.theta,
        Conditioned(site.information, mixture.distribution(best.theta)),
    )
    proposal = Proposal.single(site.posterior(conditioned)[0], conditioned.covariance)
    return saem.Exploration(history, proposal, found.failed_solves)
