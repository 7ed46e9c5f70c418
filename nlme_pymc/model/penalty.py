"""What a model's priors add to -2LL: -2 times their log densities, on the numbers' natural scales."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nlme_pymc.model.priors import Prior

# Where a prior ends inside its number's range, this times the log of the distance from that end lets
# the optimiser slide along it. It costs -2LL twice this at most.
_BARRIER = 0.005
# The relative step for the derivatives of the natural values, which are smooth and cheap.
_STEP = 1e-4


class Placed(NamedTuple):
    """A prior, with the place in theta and the range of its number."""

    prior: Prior
    place: int
    lower: float
    upper: float

    @property
    def ends(self) -> np.ndarray:
        """Those of the prior's ends that lie within the range."""
        return np.array([end for end in self.prior.support if self.lower < end < self.upper])


@dataclass(frozen=True)
class Penalty:
    """``natural`` gives the values from theta, whose entries at ``relative`` may be tiny."""

    priors: Sequence[Placed]
    natural: Callable[[np.ndarray], np.ndarray]
    relative: np.ndarray

    @cached_property
    def _log_mass(self) -> float:
        return sum(each.prior.log_mass(each.lower, each.upper) for each in self.priors)

    def __call__(self, theta: np.ndarray, *, barrier: bool = False) -> float:
        """Infinite outside a prior's support. The optimiser's version has the ``barrier``."""
        if not self.priors:
            return 0.0
        values, total = self.natural(theta), -self._log_mass
        with np.errstate(all="ignore"):
            for each in self.priors:
                total += each.prior.log_density(values[each.place])
                if barrier:
                    total += _BARRIER * np.log(abs(values[each.place] - each.ends)).sum()
        return -2 * float(total) if np.isfinite(total) else np.inf

    def derivatives(
        self, theta: np.ndarray, *, barrier: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """The score and the information that the priors add, in all of theta."""
        first, second = np.zeros((2, len(theta)))
        if not self.priors:
            return first, np.diag(second)
        values, steps = self.natural(theta), _STEP * np.maximum(abs(theta), 1)
        steps[self.relative] = _STEP * abs(theta[self.relative])
        with np.errstate(all="ignore"):
            for each in self.priors:
                k, pulls = each.place, barrier / (values[each.place] - each.ends)
                first[k], second[k] = (graph(values[k]) for graph in each.prior.derivatives)
                first[k] += _BARRIER * pulls.sum()
                second[k] -= _BARRIER * pulls @ pulls
        higher, lower = (self.natural(theta + sign * np.diag(steps)) for sign in (1, -1))
        slopes, bends = (higher - lower) / (2 * steps[:, None]), higher + lower - 2 * values
        return slopes @ first, -(slopes * second) @ slopes.T - np.diag(bends @ first / steps**2)

    def at_ends(self, theta: np.ndarray, information: np.ndarray) -> list[int]:
        """The places that a prior's end holds: there the barrier is most of their ``information``."""
        held, free = (np.diagonal(self.derivatives(theta, barrier=b)[1]) for b in (True, False))
        return [e.place for e in self.priors if 2 * (held - free)[e.place] > information[e.place]]

    def within_support(self, values: np.ndarray) -> np.ndarray:
        """Natural ``values``, with any that its prior rules out moved to where it does not."""
        values = values.copy()
        for prior, place, lower, upper in self.priors:
            lower, upper = max(lower, prior.support[0]), min(upper, prior.support[1])
            if not lower < values[place] < upper:
                is_inside = lower < prior.middle < upper
                values[place] = prior.middle if is_inside else (lower + upper) / 2
        return values
