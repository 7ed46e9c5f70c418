"""Other maxima of the likelihood: from scattered starts, and across a flip-flop."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nlme_pymc.inference import saem
from nlme_pymc.inference.checks import NUMERICAL_FAILURES
from nlme_pymc.inference.estimator import Estimator, Run
from nlme_pymc.inference.gaussian import Conditioned, Site
from nlme_pymc.inference.guessing import after_pooled_fit
from nlme_pymc.inference.importance.proposal import Proposal
from nlme_pymc.inference.solution import LocalOptimum, Solution, Stream, generator
from nlme_pymc.inference.surrogate import RELATIVES_RADIUS, SURE, maximise_surrogate
from nlme_pymc.inference.symmetry import Symmetry, find_symmetries
from nlme_pymc.inference.trust_region import Estimate

# A difference in -2LL that a likelihood ratio test at 5% does not notice.
AS_WELL = 3.84
TWIN = "flip-flop twin"
# Typical values are scattered by one unit, and by this many where the data determine them less well.
_LEAP = 6.0
# Further starts need only find their hill, with this share of the points.
_SCOUTING_PRECISION = 1 / 8


def _twin(
    estimator: Estimator, near: Estimate, matrix: np.ndarray, rng: np.random.Generator
) -> Run | None:
    """The sites of the twin are the fit's own, mapped. So it is scored with no solving, and fitted
    only if it comes close."""
    population, own = estimator.population, near.state.site
    site = Site(own.anchor @ matrix.T, own.slope @ matrix, matrix.T @ own.information @ matrix)
    means, theta = near.expansion.distribution.means, near.theta.copy()
    design = population.design(theta).reshape(means.size, -1)
    theta[population.mean_places] += np.linalg.lstsq(design, (means @ matrix.T - means).ravel())[0]
    if (distribution := population.valid_distribution(theta)) is None:
        return None
    origin = site.expansion(Conditioned(site.information, distribution))
    optimum = maximise_surrogate(population, theta, origin, near.scales.units, RELATIVES_RADIUS)
    if optimum.expansion.minus2ll > own.expansion(near.state.conditioned).minus2ll + 2 * AS_WELL:
        return None
    theta = near.scales.bounded(population, optimum.theta)
    conditioned = Conditioned(site.information, population.distribution(theta))
    proposal = Proposal.single(site.posterior(conditioned)[0], conditioned.covariance)
    twin = estimator.run_from(theta, proposal, rng)
    return None if twin.solution.problem or _are_same(near, twin.estimate) else twin


def _scattered(
    estimator: Estimator, near: Estimate, centre: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """The model's values, with ``centre``'s typical ones moved by standard normal ``steps``.

    Other optima lie beyond the directions that the data hardly determine ``near`` a known one, so
    along those the steps are long leaps.
    """
    population, theta = estimator.population, saem.widened(estimator.population)
    typical = np.isin(near.derivatives.places, [*population.typical.values()])
    places, units = near.derivatives.places[typical], near.scales.units[typical]
    sizes, axes = np.linalg.eigh(
        near.information[np.ix_(typical, typical)] * np.outer(units, units)
    )
    theta[places] = centre[places] + units * (
        axes * np.where(sizes < 1, _LEAP, 1.0) @ axes.T @ steps[typical]
    )
    return after_pooled_fit(population, estimator.compiled, theta)


def _are_same(first: Estimate, second: Estimate) -> bool:
    """Whether they fit equally well, and one lies within the other's confidence region, roughly."""
    if abs(first.expansion.minus2ll - second.expansion.minus2ll) > 1 + SURE * np.hypot(
        first.mc_error, second.mc_error
    ):
        return False
    gap = (first.theta - second.theta)[first.population.free]
    return bool(min(gap @ each.information @ gap for each in (first, second)) < len(gap) + AS_WELL)


def flip_flop_twin(
    estimator: Estimator, near: Estimate, symmetries: list[Symmetry], rng: np.random.Generator
) -> Run | None:
    """The optimum on the other side, if there is one that fits nearly as well."""
    for symmetry in symmetries:
        with suppress(*NUMERICAL_FAILURES):
            if twin := _twin(estimator, near, symmetry.matrix, rng):
                return twin
    return None


def best_optimum(
    estimator: Estimator, starts: int, max_iterations: int, rng: np.random.Generator
) -> Solution:
    """The best of ``starts`` fits, with a list of those that differ.

    A fit with slow absorption gives way to a twin that is clearly better. The usual side of a
    flip-flop is kept even then, because its volume is the plausible one.
    """
    runs = [estimator.run(rng, max_iterations)]
    scout = replace(estimator, precision=_SCOUTING_PRECISION)
    # In opposite pairs, so that both sides of each direction are tried.
    halves = rng.standard_normal((starts // 2, estimator.population.free.sum()))
    for number, steps in zip(
        range(2, starts + 1), (sign * half for half in halves for sign in (1, -1))
    ):
        best = min(runs, key=lambda run: run.solution.minus2ll)
        if estimator.goes_on(f"start {number} of {starts}"):
            with suppress(*NUMERICAL_FAILURES):
                # A first fit drifts far along its ridges, so the model's values are the usual centre.
                # A better optimum takes their place for every other pair of starts.
                is_better = best.solution.minus2ll <= runs[0].solution.minus2ll - 1
                around_best = is_better and number // 2 % 2 == 1
                centre = best.solution.theta if around_best else estimator.population.start
                run = scout.run(
                    rng,
                    max_iterations,
                    _scattered(
                        estimator, (best if around_best else runs[0]).estimate, centre, steps
                    ),
                )
                if run.solution.minus2ll < best.solution.minus2ll + 1 and not _are_same(
                    run.estimate, best.estimate
                ):
                    run = estimator.run_from(run.solution.theta, run.solution.proposal, rng)
                runs.append(run)
    # Where Monte Carlo error cannot tell fits apart, one that converged goes first.
    groups: list[list[Run]] = []
    for run in sorted(
        runs,
        key=lambda run: (
            run.solution.precision < estimator.precision,
            run.solution.minus2ll + bool(run.solution.problem),
        ),
    ):
        if same := [group for group in groups if _are_same(group[0].estimate, run.estimate)]:
            same[0].append(run)
        else:
            groups.append([run])
    best = groups[0][0]
    optima = [_listed(group[0].solution, len(group)) for group in groups]
    typical = best.estimate.expansion.distribution.means.mean(axis=0)
    flipped = [
        s for s in best.symmetries if s.speeds_absorption(typical) and estimator.goes_on(TWIN)
    ]
    twin = flip_flop_twin(estimator, best.estimate, flipped, rng)
    if twin and twin.solution.minus2ll < best.solution.minus2ll - AS_WELL:
        best, optima = twin, [_listed(twin.solution, 0), optima[0]._replace(note=TWIN), *optima[1:]]
    return replace(best.solution, optima=tuple(optima))


def _listed(solution: Solution, starts: int) -> LocalOptimum:
    return LocalOptimum(solution.theta, solution.minus2ll, starts, solution.problem)


def with_twin(
    estimator: Estimator, solution: Solution, near: Callable[[], Estimate]
) -> list[LocalOptimum]:
    """The solution's optima and its twin, which takes the place of one that is the same."""
    optima = list(solution.optima or [_listed(solution, 1)])
    if not solution.estimated or solution.problem or any(found.note == TWIN for found in optima):
        return optima
    symmetries = find_symmetries(
        estimator.compiled, estimator.population.distribution(solution.theta), solution.centre
    )
    flips, rng = (
        [s for s in symmetries if s.is_flip_flop],
        generator(solution.seed, Stream.SEARCH, 1),
    )
    if flips and (twin := flip_flop_twin(estimator, near(), flips, rng)):
        same = [
            o for o in optima[1:] if _are_same(twin.estimate, replace(twin.estimate, theta=o.theta))
        ]
        optima = [o for o in optima if not any(o is each for each in same)]
        optima.append(_listed(twin.solution, sum(o.starts for o in same))._replace(note=TWIN))
    return [optima[0], *sorted(optima[1:], key=lambda optimum: optimum.minus2ll)]
