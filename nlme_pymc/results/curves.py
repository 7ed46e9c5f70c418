"""Some of a study's subjects, solved at times of our choosing."""

import numpy as np

from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.model.population import Population
from nlme_pymc.results.replicates import Replicates, replicate


class Curves:
    """The subjects at the positions ``subjects``, repeats included, observed only at ``times``.

    ``times`` has a row, in rising order, for each of their stretches. Their ``x`` means what it
    does in the whole ``population``.
    """

    def __init__(
        self, population: Population, subjects: np.ndarray, times: np.ndarray, endpoint: str
    ) -> None:
        whole, records = population.data, population.data.records
        # Two more subjects, never solved, give the part a dose and as many occasions as the whole.
        occasions = population.segments.occasion[population.segments.of_record]
        dosing = records.evid.isin([1, 4]).to_numpy() * (1 + records.amt.fillna(0).to_numpy())
        chosen = np.append(subjects, records.subject.iloc[[dosing.argmax(), occasions.argmax()]])
        part = whole.resample(chosen)._edited(subjects=whole.subjects[chosen])
        opening = part.records.time.to_numpy()[np.diff(part.stretches, prepend=-1) > 0]
        spare = np.tile(opening[len(times) :, None], times.shape[1])
        sampled = part.sampled_at(np.vstack([times, spare]), endpoint).varying_like(whole)
        self._population = Population(population.model, sampled)
        self._compiled = CompiledModel(self._population, None)
        (own,) = (each for each in self._compiled.endpoints if each.name == endpoint)
        self.endpoint = own.take(slice(times.size))

    def solve(self, x: np.ndarray, theta: np.ndarray) -> Replicates:
        """``x`` has the axes replicate, subject and entry."""
        return replicate(self._compiled, x, self._population.distribution(theta).segments)
