"""What the present model's conditional distributions say about the candidates."""

import numpy as np

from nlme_pymc.covariates.search.correlation import log_p_value
from nlme_pymc.covariates.search.judge import Judge


class Conditional:
    """Each subject's draws are averaged with their importance weights, so the tests have no noise
    of their own to speak of."""

    def __init__(self, judge: Judge) -> None:
        self._judge, self.key = judge, judge.current
        score, self._population = judge.scorer.scores[self.key], judge.scorer.population(self.key)
        assert score.theta is not None and score.centre is not None and score.covariance is not None
        self._theta, self._distribution = score.theta, self._population.distribution(score.theta)
        weights = score.responsibilities
        self._weights = np.ones(len(score.centre)) if weights is None else weights.ravel()
        self.eta = self._averaged(score.centre - self._distribution.centres)
        self.covariance = self._averaged(score.covariance)
        self.precision = np.linalg.inv(self._distribution.covariance)

    def _averaged(self, values: np.ndarray) -> np.ndarray:
        """Over a mixture's classes."""
        return self._distribution.by_subject((values.T * self._weights).T)

    def basis(self, index: int) -> np.ndarray:
        return np.asarray(self._judge.space.relations[index].basis[self._judge.scorer.subjects])

    def dimension(self, parameter: str) -> int:
        population = self._population
        return list(population.random).index(list(population.model.parameters).index(parameter))

    def regression(self, parameter: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The parameter's averaged draws, less its fixed effects; and its free effects' bases."""
        population, dimension = self._population, self.dimension(parameter)
        response, bases = self.eta[:, dimension], dict[str, np.ndarray]()
        for effect in population.effects:
            if (
                effect.parameter == population.random[dimension]
                and population.free[effect.places].all()
            ):
                response = response + self._averaged(effect.value(self._theta))
                earlier = bases.get(effect.term.column, np.empty((len(response), 0)))
                bases[effect.term.column] = np.hstack([earlier, self._averaged(effect.basis)])
        return response, bases

    def log_p(self, index: int) -> float:
        """An absent relation is tested on eta alone; a present one beside the parameter's others."""
        parameter, column = self._judge.space.relations[index].pair
        if index not in self.key:
            return log_p_value(self.eta[:, self.dimension(parameter)], self.basis(index))
        response, bases = self.regression(parameter)
        return log_p_value(response, bases.pop(column), list(bases.values()))
